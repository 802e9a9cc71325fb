"""The operator's decisions. This package does no I/O, and its callers pass the time in.

Start with `turns`, which shares out one GPU's bytes. `placement` chooses a replica's GPU, `lifecycle` decides
rollouts, caps and statuses, and `cordon` says what a GPU's health means for its replicas. `terms` and `usage`
are inputs that they share.

Most decisions are pure functions of a snapshot. Placement's record of the move under way, and the admission
of models under a cap, keep state between calls.
"""
