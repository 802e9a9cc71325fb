"""What any Kubernetes controller needs.

`client` makes calls, and `watch` keeps each `cache` current. `election` picks the leader, and `events`
records Events. `side_ports` serves the `metrics` and the liveness probe.
"""
