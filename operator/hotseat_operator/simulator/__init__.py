"""Replays a trace through the real arbiter, policy and placement, with simulated engines in virtual time.

`trace` reads the requests, `models` sizes their models, and `study` chooses which runs to make. `replay`
makes one run. `cluster` places the replicas, each `gpu` runs its arbiter, and an `engine` follows its grant
and runs its `batch`. `clock` and `costs` say how long that takes. `outcome` sums a run up, and `figures`,
`assumptions` and `timeline` present it.
"""
