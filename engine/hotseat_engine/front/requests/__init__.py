"""Requests, in a form that belongs to no API.

`request.py` is what every API's parser makes. `validation.py` reads a JSON body, and `defaults.py` holds the
model's sampling defaults. `journal.py` keeps the open requests and their tokens, `waits.py` times their
waits, and `poison.py` finds a request that crashes workers.
"""
