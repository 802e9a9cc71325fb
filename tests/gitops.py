"""How Argo CD and Flux judge a resource."""

import re
import subprocess

import yaml

from tests.conda import installed
from tests.processes import ROOT


def argo_cd(resource):
    """Runs the script of the docs as Argo CD does: in Lua 5.1, and with most libraries closed."""
    (entries,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "gitops.md").read_text(), re.DOTALL)
    script = yaml.safe_load(entries)[f"resource.customizations.health.hotseat.dev_{resource['kind']}"]
    program = f"""
        local check = assert(loadstring({_lua(script)}))
        obj, string, math, io, debug, coroutine = {_lua(resource)}
        getmetatable("").__index = nil
        local health = check()
        print(health.status, health.message)
    """
    ran = subprocess.run([installed("lua=5.1") / "lua", "-"], input=program, capture_output=True, text=True)
    assert not ran.stderr
    return tuple(ran.stdout.removesuffix("\n").split("\t", 1))


def _lua(value):
    match value:
        case dict():
            return "{" + ", ".join(f"[{_lua(key)}] = {_lua(each)}" for key, each in value.items()) + "}"
        case list():
            return "{" + ", ".join(map(_lua, value)) + "}"
        case str():
            return '"' + "".join(f"\\{byte}" for byte in value.encode()) + '"'
    return "nil" if value is None else str(value).lower()


def flux(resource):
    """What `Compute` in fluxcd/cli-utils' pkg/kstatus/status returns for a kind that it does not know."""
    generation, status = resource["metadata"]["generation"], resource.get("status", {})
    if status.get("observedGeneration", generation) != generation:
        return "InProgress"
    conditions = [(each["type"], each["status"]) for each in status.get("conditions", [])]
    verdicts = {("Reconciling", "True"): "InProgress", ("Stalled", "True"): "Failed"}
    if found := [verdicts[each] for each in conditions if each in verdicts]:
        return found[0]
    return "Current" if dict(conditions).get("Ready", "True") == "True" else "InProgress"


def verdicts(resource):
    return argo_cd(resource)[0], flux(resource)
