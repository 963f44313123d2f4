"""The longer sentences about a failure, by subject. cmtrace/tcp/causes.py chooses among them."""
