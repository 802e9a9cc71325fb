"""Turns tokens into text, reasoning and tool calls."""
