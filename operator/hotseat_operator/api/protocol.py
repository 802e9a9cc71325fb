"""Reads what an engine says, in every version of the protocol that has been released."""

from typing import TypeVar

import msgspec

from hotseat_engine.contract import OLDEST_PROTOCOL, PROTOCOL, Report, Sizing

MISMATCH = "ProtocolMismatch"

_Message = TypeVar("_Message", Report, Sizing)


class OtherProtocol(ValueError):
    pass


class _Versioned(msgspec.Struct):
    protocol: int


def read(data: bytes | str, type: type[_Message]) -> _Message:
    """Decodes a message. It checks the version first, because another version may have any shape."""
    if not OLDEST_PROTOCOL <= (spoken := msgspec.json.decode(data, type=_Versioned).protocol) <= PROTOCOL:
        raise OtherProtocol(
            f"it speaks protocol {spoken}, and this operator {OLDEST_PROTOCOL} to {PROTOCOL}. "
            "Use the engine image of this release."
        )
    return msgspec.json.decode(data, type=type)
