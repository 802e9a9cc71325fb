"""The engine's API keys."""

import secrets

from fastapi import APIRouter, Depends, Request

from hotseat_shared.refusal import Refusal


def keyed_router(keys: list[str] | None) -> APIRouter:
    """A router whose routes need one of these bearer tokens, if there are any."""

    async def require_key(request: Request) -> None:
        given = request.headers.get("authorization", "").encode()
        if keys and not sum(secrets.compare_digest(given, f"Bearer {key}".encode()) for key in keys):
            raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")

    return APIRouter(dependencies=[Depends(require_key)])
