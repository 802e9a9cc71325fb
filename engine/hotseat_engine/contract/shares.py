"""How a gateway tells an engine whose request it is, and for how long that request may be kept waiting."""

import hmac
from urllib.parse import quote

# The name of the client's key, percent-encoded. A model's keys share its queue and its batch fairly.
KEY_HEADER = "Hotseat-Key"
# An engine believes `KEY_HEADER` only beside its model's `gateway_token` in this header, since a client can
# also reach an engine through the model's own Service. The arbiter sends the token's digest, in `Trust`.
GATEWAY_HEADER = "Hotseat-Gateway"
# This header makes a request *deferred*, as a batch's lines are. Its value is the seconds until the request
# is *due*. Until then it runs only in what interactive requests leave, and does not time out. From then on it
# gets its key's share, and its model gets turns, as far as other models' requests still keep their maxWait.
# It only lowers a request's standing, so anybody may send it.
DEADLINE_HEADER = "Hotseat-Deadline"


def gateway_token(gateway_key: bytes, model: str) -> str:
    """Derives a token from the model's `namespace/name`, so that one model's token opens no other."""
    return hmac.digest(gateway_key, model.encode(), "sha256").hex()


def key_headers(name: str, model: str, gateway_key: bytes) -> dict[str, str]:
    """The headers with which a gateway vouches that a request to this model is from the key of this name."""
    return {KEY_HEADER: quote(name, errors="replace"), GATEWAY_HEADER: gateway_token(gateway_key, model)}
