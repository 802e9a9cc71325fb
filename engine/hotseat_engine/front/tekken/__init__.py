"""Mistral's own tokenizer file, tekken.json, which some models ship with no other and with no chat template.

`vocabulary.py` makes a tokenizer of the file, and `chat.py` writes the prompts of its version. Both give the
tokens that mistral-common gives. transformers can do neither for every file unless that library is installed.
"""
