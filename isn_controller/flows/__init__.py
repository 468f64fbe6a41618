"""The flow table, planning, and rolling a plan out."""
