"""Turns the URLs of a request's images into the tiles that a vision tower takes.

`loader.py` is the way in. It gets each file from `urls.py` or `fetching.py`, has `decoding.py` make plain RGB
of it, and has the model's own processor, in `processors.py`, resize and cut that.
"""
