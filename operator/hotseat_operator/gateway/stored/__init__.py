"""What a gateway keeps in its store for OpenAI's clients: files and responses.

`files.py` and `responses.py` are the routes. `access.py` gives a route the database, or says how to get one,
and `paging.py` pages a list. `history.py` joins a request to the responses before it, which
`archive.py` keeps.
"""
