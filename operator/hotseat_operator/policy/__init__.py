"""The operator's decisions. They are functions of a snapshot, and do no I/O.

Start with `turns`, which shares out one GPU's bytes. `placement` chooses a replica's GPU, `lifecycle` decides
rollouts, caps and statuses, and `cordon` says what a GPU's health means for its replicas. `terms` and `usage`
are inputs that they share.
"""
