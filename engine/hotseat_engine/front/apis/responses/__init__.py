"""OpenAI's Responses API. An engine keeps no responses: storing them is the gateway's work.

`protocol.py` declares the request body. `toolbox.py` makes functions of its several kinds of tools,
`parser.py` makes a neutral request, and `encoder.py` writes the response, whose items are in `items.py`.
"""
