"""Decides when a model's replicas start and leave, and what its status says.

`status` has the facts of a replica and the conditions that follow from them. `rollout` says which replicas
to start and retire, `inputs` which are outdated, and `sizing` when to size again. `caps` has the limits of
a namespace.
"""
