"""Decides when a model's replicas start and leave, and what its status says.

`status` has the facts of a replica and the conditions that follow from them, and `progress` judges whether a
rollout is stuck. `rollout` says which replicas to start and retire, `inputs` which are outdated, `revisions`
what to fall back on, and `sizing` when to size again. `autoscaling` says how many replicas there should be,
`adapters` what each should load, and `caps` has the limits of a namespace.
"""
