"""Where a replica's grant comes from.

Start with `source.py`, the protocol that the replica relies on. Under an arbiter, orders arrive through
`control_port.py` at `arbiter.py`, whose `fence.py` drops stale ones. An engine that runs alone uses
`standalone.py`: `sleep.py` sets a goal, and `local_grant.py` books the bytes for it in `booking_files.py`.
"""
