"""What a user asks of the engine: its flags, and the footprint that follows from them."""
