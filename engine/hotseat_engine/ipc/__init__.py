"""What passes between a front and its workers.

`messages.py` has what they send each other, and the first message carries a `worker_setup.py`. Two things go
through inherited files instead: `heartbeat.py` says what a worker is doing, and `vocabulary.py` describes the
model's tokens for grammars.
"""
