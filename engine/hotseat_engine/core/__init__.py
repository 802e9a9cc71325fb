"""Scheduler, block pool and prefix cache, and the messages between front and worker. Owns no tensors."""
