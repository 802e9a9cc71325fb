"""The routes that vLLM adds to OpenAI's: `tokenize.py` and `sleep.py`."""
