"""Requests, in a form that belongs to no API.

`request.py` is what a parser makes for a model that generates, and `pooling.py` for one that embeds or
reranks. `validation.py` reads a JSON body, and `defaults.py` holds the model's sampling defaults.
`journal.py` keeps the open requests and their tokens, `waits.py` times their waits, and `poison.py` finds a
request that crashes workers. `standing.py` says whose request it is, and `intake.py` shares out the threads.
"""
