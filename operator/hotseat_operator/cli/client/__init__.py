"""The commands that talk to a running `hotseat up` or to a cluster.

Start with `commands`, which declares the flags. `targets` reaches either kind of server, the first through
`up_client`. The other modules do the work of one command or two.
"""
