"""Starts, resizes, watches and restarts a replica's worker processes."""
