"""A refusal as an HTTP response."""

from starlette.responses import Response

from hotseat_shared.refusal import Refusal


def refused(refusal: Refusal) -> Response:
    return Response(refusal.body, refusal.status, refusal.headers)
