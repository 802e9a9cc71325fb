"""One endpoint for all models. It keeps no state of its own, and carries a request past a lost replica.

`server.py` puts it together, and `http/` listens. Each request gets a record from `record.py`, and a caller
from `keys.py`. `relay/` then passes it to a replica of a model in `directory.py`. `accounts/` holds each key
to its limits, and counts what it uses.

`stored/` has the routes of what is in the store, and `batches/` runs batches from there. `views/` has the
read-only routes, one of which shows `timeline.py`.
"""
