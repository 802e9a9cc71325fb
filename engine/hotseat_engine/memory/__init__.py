"""The arena, its host and CUDA back ends, and the weight image that fills it."""
