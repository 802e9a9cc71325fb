"""How Hotseat's objects look in a cluster, and how they are read.

`settings` and `labels` name things. `cluster_state` has the operator's caches, of which `pool_nodes` is one.
`stored` parses a model, and `gpu_status` writes a SharedGPU's status. `pod_parts` and `pod_status` serve
every kind of Pod. `heartbeats` has the agents' Leases. Gateways share the Secret of `gateway_key` and the
Lease of `wakes` with the operator.
"""
