"""Reaches a cluster's gateway from outside, through the API server's proxy."""

from hotseat_operator.kube.runtime.client import ApiError, Client, Kind

_GATEWAY = "hotseat-gateway"
_BINDINGS = Kind("rbac.authorization.k8s.io/v1", "ClusterRoleBinding")


async def ask_gateway(client: Client, path: str, query: dict[str, str], key: str | None) -> tuple[int, bytes]:
    """The status and the body, which may be the API server's own."""
    # A tenant could label a Service as the gateway's, and would then get the key. It cannot make this.
    if not (binding := await client.get(_BINDINGS, None, _GATEWAY)):
        raise ApiError(404, f"there is no ClusterRoleBinding {_GATEWAY}")
    # The API server takes `Authorization` for itself.
    headers = {"x-api-key": key} if key else {}
    return await client.proxied(binding["subjects"][0]["namespace"], f"{_GATEWAY}:http", path, query, headers)
