"""Turns a neutral request into what a worker runs.

`prompts.py` makes the tokens, with `image_tokens.py` for a model that takes images. `grammars.py` makes the
grammar, if the request needs one, and has `grammar_check.py` compile it in another process. `sequences.py`
checks the request against the model, and makes one sequence for each choice.
"""
