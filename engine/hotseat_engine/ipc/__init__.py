"""What passes between a front and its workers: messages, the heartbeat and the vocabulary file."""
