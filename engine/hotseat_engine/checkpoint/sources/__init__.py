"""The places that keep a model, and the cache of what is downloaded from them.

A `Source` (`interface.py`) is a `folder.py`, a `hub.py` or a `bucket.py`. The last reads through
`object_store.py`, in `ranges.py`. `cache.py` trims the cache, and `partial_files.py` cleans up after the hub.
"""
