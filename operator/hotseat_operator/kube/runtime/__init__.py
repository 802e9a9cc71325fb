"""What any Kubernetes controller needs.

`client` makes calls, and `watch` keeps each `cache` current. `election` picks the leader, and `events`
records Events. `exporter` serves `metrics`, and `liveness` the probe, each on a `side_port`.
"""
