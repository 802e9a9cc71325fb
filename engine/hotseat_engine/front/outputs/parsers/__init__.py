"""How models write reasoning and tool calls, and the parsers that find them in a reply.

`interface.py` has the protocols, which are all that the rest of the front uses. The `json_*` modules
implement them for models that write a call as a JSON object with a name: `json_format.py` recognizes the
model's syntax, `json_parser.py` parses a reply, and `json_syntax.py` lists the syntaxes and writes grammars.
"""
