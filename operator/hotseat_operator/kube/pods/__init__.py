"""Runs engines in Pods: the controllers' `Runtime` in a cluster.

Read `pod_runtime` first. It makes Pods with `builders`, and reads them back with `records`. It leaves volumes
to `storage`, quotas and LimitRanges to `resources`, the bounds on a pool for KV to `memory`, sizing Pods to
`sizing`, and a model's other objects to `services`, `gateway_routes` and `guards`. `status` writes the
model's status, `upgrades` paces a new release, and `release_settings` keeps an earlier one's values.
`control_key` has the engines' tokens, and `platform` stores the ledgers.
"""
