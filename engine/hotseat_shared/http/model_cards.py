"""The answers under /v1/models, which is a route of OpenAI's API and of Anthropic's.

A card has OpenAI's fields. Anthropic's clients, which all send its version header, get theirs as well.
"""

from collections.abc import Container
from datetime import UTC, datetime
from typing import Any

_ANTHROPIC_HEADER = "anthropic-version"

Card = dict[str, Any]


def card_for(headers: Container[str], card: Card) -> Card:
    if _ANTHROPIC_HEADER not in headers:
        return card
    return card | {
        "type": "model",
        "display_name": card["id"],
        "created_at": datetime.fromtimestamp(card["created"], UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": card["max_model_len"],
    }


def listing_for(headers: Container[str], cards: list[Card]) -> dict[str, Any]:
    """All the models are on one page."""
    listing = {"object": "list", "data": [card_for(headers, card) for card in cards]}
    if _ANTHROPIC_HEADER not in headers:
        return listing
    first, last = (cards[0]["id"], cards[-1]["id"]) if cards else (None, None)
    return listing | {"has_more": False, "first_id": first, "last_id": last}
