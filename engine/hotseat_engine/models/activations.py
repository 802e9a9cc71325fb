"""The activation functions, by the kernels' names and by those in transformers' configs."""

from typing import Literal

from hotseat_engine.errors import Unservable

# The kernels' interface has the same names, but it imports torch. "gelu" is the approximation by tanh.
Nonlinearity = Literal["silu", "gelu", "exact_gelu", "relu"]
_IN_CONFIGS: dict[str, Nonlinearity] = {
    "gelu": "exact_gelu",
    "gelu_python": "exact_gelu",
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


def nonlinearity(name: str) -> Nonlinearity:
    """The function that a config calls `name`."""
    if name not in _IN_CONFIGS:
        raise Unservable("UnsupportedArchitecture", f"the activation {name} is not supported")
    return _IN_CONFIGS[name]
