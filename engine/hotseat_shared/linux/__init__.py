"""What Python lacks of Linux: memory limits, the C heap, ties between processes, and memory files."""
