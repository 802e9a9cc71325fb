"""Makes a request to `/v1/responses` whole, since engines keep nothing, and stores its response.

`previous_response_id` and references to items give way to the items that they stand for. Items pass through
as raw JSON, so the gateway needs to know nothing of their kinds.
"""

from dataclasses import dataclass
from typing import Annotated

import msgspec
from msgspec import Raw
from msgspec.json import decode, encode
from pydantic_core import to_json

from hotseat_engine.contract import STORED_FIELD
from hotseat_operator.gateway.stored.archive import Archive
from hotseat_operator.store.responses import KEPT_SECONDS, StoredResponse
from hotseat_shared.http.bodies import json_object
from hotseat_shared.http.events import data_of
from hotseat_shared.http.limits import check_size
from hotseat_shared.http.refusal import Refusal

RESPONSES_PATH = "/v1/responses"
GONE = f"does not exist; it was deleted, not stored, or is over {KEPT_SECONDS // 86400} days old"
_MOST_REFERENCES = 10000
# An engine takes no more items than this, and reading many more would hold up the event loop.
_inputs = msgspec.json.Decoder(str | Annotated[list[Raw], msgspec.Meta(max_length=2**15)] | None)
_NULL = Raw(b"null")


class _Item(msgspec.Struct):
    id: str | None = None
    type: str | None = None
    role: str | None = None

    @property
    def reference(self) -> str | None:
        """The id of the item that this one stands for. A reference may leave its type out."""
        return self.id if self.type == "item_reference" or not (self.type or self.role) else None


class _Response(msgspec.Struct):
    id: str
    output: list[Raw]


class _Event(msgspec.Struct):
    type: str = ""
    response: Raw = Raw()


@dataclass(frozen=True)
class History:
    """One request's fields as an engine needs them, and the way to store its response."""

    fields: dict[str, Raw]
    archive: Archive
    owner: str
    # None if the response is not to be stored.
    items: list[Raw] | Raw | None

    async def keep(self, response: bytes) -> None:
        if self.items is not None:
            read = decode(response, type=_Response)
            stored = StoredResponse(self.owner, encode(self.items), response)
            await self.archive.add(read.id, stored, list(_by_id(read.output)))

    async def keep_streamed(self, last_events: bytes) -> None:
        """The stream's last event holds the response, unless it is an error."""
        if self.items is not None:
            event = decode(data_of(last_events)[-1], type=_Event)
            if event.type in ("response.completed", "response.incomplete"):
                await self.keep(bytes(event.response))


async def history_of(body: bytes, archive: Archive, owner: str) -> History:
    fields = _fields_of(body)
    try:
        previous = decode(fields.get("previous_response_id", _NULL), type=str | None)
        given = _inputs.decode(fields.get("input", _NULL))
        given = [_user_message(given)] if isinstance(given, str) else given or []
        references = [decode(item, type=_Item).reference for item in given]
    except (ValueError, RecursionError):
        # The engine names what is wrong with it.
        return History(fields, archive, owner, None)
    items = await _earlier(archive, owner, previous)
    referred = await _referred(archive, owner, set(filter(None, references)))
    items += [
        referred[reference] if reference else item for item, reference in zip(given, references, strict=True)
    ]
    check_size(sum(map(len, items)))
    kept: list[Raw] | Raw = items
    if previous or referred:
        kept = fields["input"] = Raw(encode(items))
    fields.pop("previous_response_id", None)
    store = bytes(fields.get("store", _NULL)) in (b"null", b"true") and archive.has_room
    fields[STORED_FIELD] = Raw(encode({"previous_response_id": previous or None, "store": store}))
    return History(fields, archive, owner, kept if store else None)


def _fields_of(body: bytes) -> dict[str, Raw]:
    try:
        return decode(body, type=dict[str, Raw])
    except (ValueError, RecursionError):
        # Python's clients write NaN and Infinity. They stay for the engine to judge, except in the input,
        # where they become null, since its items are stored as JSON.
        fields = json_object(body).items()
        return {name: Raw(encode(value) if name == "input" else to_json(value)) for name, value in fields}


async def _earlier(archive: Archive, owner: str, response_id: str | None) -> list[Raw]:
    if not response_id:
        return []
    if (stored := await archive.find(owner, response_id)) is None:
        message = f"previous response {response_id[:100]} {GONE}"
        raise Refusal(400, message, param="previous_response_id", code="previous_response_not_found")
    return decode(stored.input, type=list[Raw]) + decode(stored.response, type=_Response).output


async def _referred(archive: Archive, owner: str, item_ids: set[str]) -> dict[str, Raw]:
    if len(item_ids) > _MOST_REFERENCES:
        raise Refusal(400, f"input refers to more than {_MOST_REFERENCES} items", param="input")
    found: dict[str, Raw] = {}
    for response in await archive.with_items(owner, item_ids):
        found |= _by_id(decode(response, type=_Response).output)
    if missing := item_ids - found.keys():
        raise Refusal(404, f"the response with item {min(missing)[:100]} {GONE}", param="input")
    return found


def _by_id(items: list[Raw]) -> dict[str, Raw]:
    return {item_id: item for item in items if (item_id := decode(item, type=_Item).id)}


def _user_message(text: str) -> Raw:
    return Raw(encode({"type": "message", "role": "user", "content": text}))
