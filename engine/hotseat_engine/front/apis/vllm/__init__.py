"""The routes that vLLM adds to OpenAI's."""
