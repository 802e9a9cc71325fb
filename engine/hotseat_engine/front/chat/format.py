"""How one model is told about a conversation and its tools, and how it replies."""

from hotseat_engine.front.outputs.parsers.json_format import JsonChatFormat

ChatFormat = JsonChatFormat
