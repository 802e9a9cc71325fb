"""What each account may use, and has used. Nothing here knows of an HTTP request.

`key_lines.py` reads a key's name and limits, and `rate_limits.py` holds an account to those. `tally.py` adds
up one request's receipts from its replicas, and `usage_writer.py` takes the result to the store.
"""
