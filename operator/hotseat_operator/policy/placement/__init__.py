"""Decides which GPUs a replica goes to, and when it moves.

`gpu_load` has the inputs, `choice` places a new replica, and `rebalance` picks one to move. `host_pool` says
how the default pool for KV yields host memory, and `spare` where one more replica would help.
"""
