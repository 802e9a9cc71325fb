"""`hotseat status` on a cluster, before a stand-in API server that lets its user into one namespace."""

import asyncio
import json

from aiohttp import web
from aiohttp.test_utils import TestServer
from typer.testing import CliRunner

from hotseat_operator.cli.main import app
from tests.operator.resources import manifest


def kubeconfig_flag(folder, server, **context):
    config = {
        "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.port}"}}],
        "users": [{"name": "u", "user": {"token": "t"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"} | context}],
        "current-context": "c",
    }
    (folder / "config").write_text(json.dumps(config))
    return f"--kubeconfig={folder / 'config'}"


async def listing(request):
    if request.path == "/apis/hotseat.dev/v1alpha1/namespaces/red/modeldeployments":
        # As in an upgrade, the CRD is later than the command.
        return web.json_response({"metadata": {}, "items": [manifest("coder", "red", laterField=1)]})
    return web.json_response({"message": "forbidden"}, status=403)


async def test_a_tenant_sees_its_own_namespace_and_is_told_how(tmp_path):
    def status(*flags):
        return CliRunner().invoke(app, ["status", "-o", "json", kubeconfig, *flags])

    api = web.Application()
    api.router.add_get("/{path:.*}", listing)
    async with TestServer(api) as server:
        kubeconfig = kubeconfig_flag(tmp_path, server)
        own, whole = [await asyncio.to_thread(status, *flags) for flags in (["-n", "red"], [])]
    seen = json.loads(own.stdout)
    assert (seen["gpus"], [model["name"] for model in seen["models"]]) == ([], ["coder"])
    assert (whole.exit_code, "status --namespace" in whole.stderr) == (1, True)
    gone = await asyncio.to_thread(status)
    assert (gone.exit_code, "no answer from" in gone.stderr) == (1, True)
