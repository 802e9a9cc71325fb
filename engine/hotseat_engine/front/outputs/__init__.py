"""Turns the worker's tokens into typed events, which any API's encoder can write.

`events.py` lists the events. `event_stream.py` reads one request's tokens from the journal, and gives each to
its choice's decoder in `choice_decoder.py`. That uses `detokenizer.py` for the text and the stop strings, and
`parsers/` for reasoning and tool calls. For a model that embeds or reranks, `row_stream.py` does it all.
"""
