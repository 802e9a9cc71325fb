"""The programs that run in a cluster, or talk to one.

`operator` builds the controllers, and `changes` feeds them from the watches. `agent` runs on each node, with
`processes`. `gateway` follows the models, and `hooks` are the chart's Jobs. `overview`, `logs` and
`gateway_proxy` serve the command.
"""
