"""Starts, resizes, watches and restarts a replica's worker processes.

Read `state.py` and `state_machine.py` first. They decide, with the rules in `restarts.py` and `fallbacks.py`.
`supervisor.py` carries the decisions out on `ranks.py`: a set of processes (`process.py`) that `spawner.py`
forks, each with a socket (`channel.py`). A first set only writes the weight image, and needs no grant.
`watchdog.py` and `stall.py` notice a process that hangs. `weight_images.py` empties or moves the weight
images while there is no worker.
"""
