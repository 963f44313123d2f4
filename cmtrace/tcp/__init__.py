"""TCP: its hooks, records and causes."""
