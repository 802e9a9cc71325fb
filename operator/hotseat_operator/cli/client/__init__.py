"""The commands that talk to a running `hotseat up` or to a cluster.

Start with `commands`, which declares them. `targets` reaches the server that the `target_flags` name, and a
`hotseat up` through `up_client`. The other modules do the work of one command or two.
"""
