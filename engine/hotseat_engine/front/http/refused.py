"""A refusal as an HTTP response."""

from starlette.responses import Response

from hotseat_shared.refusal import Refusal
from hotseat_shared.routes import error_format


def refused(refusal: Refusal, path: str) -> Response:
    return Response(error_format(path).body(refusal), refusal.status, refusal.headers)
