"""The GPU kit: Hotseat's hardware checks and benchmarks, packed for a machine with no network.

`build` writes the kit, and the kit's `run` script starts `main`. That runs on the machine's own Python, so
it and what it imports at first use only the standard library.
"""


class CannotRun(Exception):
    """No part can run. The message names the cause and the way out."""
