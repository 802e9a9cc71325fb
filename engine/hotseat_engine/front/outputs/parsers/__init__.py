"""How models write reasoning and tool calls, and the parsers that find them in a reply.

`interface.py` has the protocols, and `formats.py` lists the formats under vLLM's names. `reply.py` reads a
reply from a `Cursor`, and hands each call to its format: `json_calls.py`, `mistral.py`, `qwen_xml.py` or
`gemma4.py`. A format also writes its calls' grammar, with the `LarkWriter` of `lark.py`, and learns the types
of arguments from `schema.py`.
"""
