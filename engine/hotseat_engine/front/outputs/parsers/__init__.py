"""How models write reasoning and tool calls, and the parsers that find them in a reply.

`interface.py` has the protocols, and `formats.py` lists the formats under vLLM's names. `reply.py` reads a
reply from a `Cursor`, and hands each call to its format: `json_calls.py`, `mistral.py`, `gemma4.py`, or
`qwen_xml.py` and `glm.py`, which share `elements.py`. A format also writes its calls' grammar, with the
`LarkWriter` of `lark.py`, and learns the types of arguments from `schema.py`. `harmony.py` takes the place of
`reply.py` for gpt-oss. Both build on `choice_parser.py`.
"""
