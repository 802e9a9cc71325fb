"""The wire formats. No other part of the front knows one.

`interface.py` says what an API that generates consists of: a parser and an encoder. `openai/` has chats and
completions, `responses/` and `anthropic/` have the APIs that agents use, and `vllm/` has the routes that vLLM
adds. `http/app.py` registers them, and `openapi.py` describes their bodies.

The APIs share `unions.py` (objects told apart by their type), `transcript.py` (messages from items),
`tools.py` (the rules about tools), `blocks.py` (items from events) and `tokenizing.py` (counting a prompt).
All that generate also take the sampling fields of `openai/protocol.py`, which `openai/parser.py` reads.
"""
