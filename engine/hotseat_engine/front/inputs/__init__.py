"""Turns a neutral request into what a worker runs.

`prompts.py` makes the tokens, with `image_tokens.py` for a model that takes images. `overlong.py`,
`overlong_chat.py` and `render_limit.py` bound the time that this may take. `grammars.py` makes the grammar,
if the request needs one, and has `grammar_check.py` compile it in another process. `sequences.py` checks the
request against the model, and makes one sequence for each choice. For a model that embeds or reranks,
`texts.py` does it all.
"""
