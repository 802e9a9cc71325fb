"""The routes that vLLM adds to OpenAI's: `tokenize.py`, `sleep.py`, and `scores.py` for rerankers."""
