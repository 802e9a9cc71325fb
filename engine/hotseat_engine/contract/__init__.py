"""What an engine and the operator's side say to each other.

`footprint.py` is how a replica fills a grant. `control.py` has the messages between an arbiter and an engine,
and `demand.py` sums up the open requests for those. `relaying.py` has what a gateway and an engine add to a
request and its response, `shares.py` the headers that say whose request it is and how urgent, and
`receipts.py` what it has used.

The operator imports no other engine package, except that `hotseat validate` uses the engine's parser of
flags. Programs import every name from here.
"""

from hotseat_engine.contract.control import *  # noqa: F403
from hotseat_engine.contract.demand import *  # noqa: F403
from hotseat_engine.contract.footprint import *  # noqa: F403
from hotseat_engine.contract.receipts import *  # noqa: F403
from hotseat_engine.contract.relaying import *  # noqa: F403
from hotseat_engine.contract.shares import *  # noqa: F403
