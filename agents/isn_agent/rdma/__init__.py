"""RoCE queue pairs, which the preloaded verbs shim in shim/ reports and labels."""
