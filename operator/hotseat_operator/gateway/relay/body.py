"""A request's body at the gateway, which reads a few of its fields and passes it on byte for byte."""

import re
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from hotseat_operator.gateway.relay.conversation import PromptFields
from hotseat_shared.http.bodies import json_object
from hotseat_shared.http.refusal import Refusal

# A larger body goes to its replica in parts of this size, between which other streams go on.
_WRITE_BYTES = 2**18
_EMPTY = re.compile(rb"\s*\{\s*\}")


class _Fields(PromptFields):
    model: str | None = None
    stream: bool | None = None


_fields = msgspec.json.Decoder(_Fields)


@dataclass(frozen=True)
class Body:
    content: bytes
    # It is empty if the body names no model.
    model: str
    stream: bool
    prompt: PromptFields | None = None

    @classmethod
    def parse(cls, content: bytes) -> "Body":
        model: Any
        try:
            fields = _fields.decode(content)
            model, stream = fields.model, fields.stream
        except (ValueError, RecursionError):
            # An engine's parser is slower, but has the last word, since it takes a little more than JSON.
            fields = None
            model, stream = map(json_object(content).get, ("model", "stream"))
        if not isinstance(model, str | None):
            raise Refusal(400, "model must be a string", param="model")
        return cls(content, model or "", stream is True, fields)

    def rewritten(self, fields: Mapping[str, msgspec.Raw]) -> "Body":
        """A body for the same model, with these fields in place of its own."""
        prompt = {name: fields[name] for name in PromptFields.__struct_fields__ if name in fields}
        return replace(self, content=msgspec.json.encode(fields), prompt=PromptFields(**prompt))

    def overridden(self, fields: dict[str, object]) -> tuple[bytes | AsyncIterator[memoryview], int]:
        """The data to send, and its length. `fields` go last, since an engine takes a name's last value."""
        head = memoryview(self.content)[: self.content.rindex(b"}")]
        tail = (b"" if _EMPTY.match(self.content) else b",") + msgspec.json.encode(fields)[1:]

        async def parts() -> AsyncIterator[memoryview]:
            for start in range(0, len(head), _WRITE_BYTES):
                yield head[start : start + _WRITE_BYTES]
            yield memoryview(tail)

        return parts() if len(head) > _WRITE_BYTES else bytes(head) + tail, len(head) + len(tail)
