"""How Hotseat's objects look in a cluster, and how they are read.

`settings` and `labels` name things, and `cluster_state` has the operator's caches. `stored` parses a model,
and `gpu_status` writes a SharedGPU's status. `pod_parts` and `pod_status` serve every kind of Pod.
`heartbeats` has the agents' Leases, and `gateway_key` the Secret that gateways share with the operator.
"""
