"""Turns messages and text into tokens and grammars."""
