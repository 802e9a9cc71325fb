"""Benchmarks of any OpenAI server, seen from a client.

`client` times one streamed answer. `serve` uses it to measure a server under a load of `prompts`, and `swap`
to time the switch between models. `spread` computes the percentiles.
"""
