"""One OpenAI endpoint for all models."""
