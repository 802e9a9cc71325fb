"""The routes of what a gateway keeps in its store: `files.py` and `responses.py`.

`access.py` gives a route the database, or says how to get one. `paging.py` is how OpenAI's lists are paged.
"""
