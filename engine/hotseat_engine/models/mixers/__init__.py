"""The mixers: the part of a layer in which a token learns about those before it. Read `interface.py` first.

A mixer is one folder. Its `spec.py` has its tensors, sharding rule, cache and scratch estimate, and its
`layer.py` has its arithmetic and kernel checks. To add one, write that folder and name it in `Mixer`.
The layers with a recurrent state share `recurrent.py`.
"""

from hotseat_engine.models.mixers.attention.spec import Attention
from hotseat_engine.models.mixers.delta_net.spec import DeltaNet
from hotseat_engine.models.mixers.mamba.spec import Mamba

# Every mixer's spec. msgspec needs them in one type to decode a `ModelSpec`.
Mixer = Attention | DeltaNet | Mamba
