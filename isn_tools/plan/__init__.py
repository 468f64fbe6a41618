"""`isn plan`: flows from users' files, planned offline and compared with ECMP."""
