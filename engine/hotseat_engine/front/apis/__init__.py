"""The wire formats. No other part of the front knows one.

`interface.py` says what an API that generates consists of: a parser and an encoder. `openai/` is the first,
and `vllm/` has the routes that vLLM adds. `openapi.py` describes the bodies. `http/app.py` registers them.
"""
