"""What the gateway does for every route.

`listening.py` accepts connections, also on the ports of `model_ports.py`, which serve the models' own
Services. `cors.py` and `errors.py` are middleware, and `shutdown.py` drains a gateway Pod.
"""
