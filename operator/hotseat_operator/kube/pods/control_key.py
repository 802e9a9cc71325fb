"""The operator's one Secret, from which each engine's control token is derived."""

import base64
import hmac
import secrets

from hotseat_operator.kube.runtime.client import SECRETS, ApiError, Client

_SECRET = "hotseat-control-key"


async def load_key(client: Client, namespace: str) -> bytes:
    """Reads the key, or draws it. The chart makes the Secret empty, so rendering it again keeps the key."""
    secret = await client.get(SECRETS, namespace, _SECRET)
    if secret is None:
        raise SystemExit(f"the Secret {_SECRET} is missing from {namespace}. `helm upgrade` makes it again.")
    if not secret.get("data", {}).get("key"):
        metadata = {name: secret["metadata"][name] for name in ("namespace", "name", "resourceVersion")}
        data = {"key": base64.b64encode(secrets.token_bytes(32)).decode()}
        try:
            secret = await client.merge(SECRETS, {"metadata": metadata, "data": data})
        except ApiError as error:
            if error.status != 409:
                raise
            return await load_key(client, namespace)
    return base64.b64decode(secret["data"]["key"])


def control_token(key: bytes, pod: str) -> str:
    """Derives the token from the Pod's `namespace/name`, so that one Pod's token opens no other."""
    return hmac.digest(key, pod.encode(), "sha256").hex()
