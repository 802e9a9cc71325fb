"""Records Kubernetes Events. Nothing depends on them, so one that cannot be written is only logged."""

import logging
import secrets

from hotseat_operator.api.conditions import timestamp
from hotseat_operator.kube.runtime.cache import key_of
from hotseat_operator.kube.runtime.client import EVENTS, ApiError, Client, Object

log = logging.getLogger(__name__)


async def record(
    client: Client, about: Object, reason: str, message: str, *, warning: bool = False, once: str = ""
) -> None:
    """Of all Events about an object with the same `once`, only the first is recorded."""
    log.log(logging.WARNING if warning else logging.INFO, "%s: %s: %s", key_of(about), reason, message)
    metadata, now = about["metadata"], timestamp()
    subject = {name: metadata[name] for name in ("namespace", "name", "uid") if name in metadata}
    prefix = metadata["name"][:200].rstrip("-.")
    event = {
        "metadata": {
            "namespace": metadata.get("namespace", "default"),
            "name": f"{prefix}-{once or secrets.token_hex(6)}",
        },
        "involvedObject": subject | {"apiVersion": about["apiVersion"], "kind": about["kind"]},
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message[:1024],
        "source": {"component": "hotseat-operator"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        await client.create(EVENTS, event)
    except ApiError as error:
        if error.status != 409:
            log.info("could not record that Event: %s", error)
