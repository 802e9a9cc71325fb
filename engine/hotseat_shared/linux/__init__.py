"""What Linux offers and Python's library does not: memory limits, ties between processes, memory files."""
