"""The commands that talk to a running `hotseat up` or to a cluster.

Start with `targets`, which reaches either. `commands` declares the flags, and the other modules do the work.
"""
