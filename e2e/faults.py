"""Harm that is done to the harness's own cluster from outside: to its processes and to its network."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from e2e.cluster import Cluster, Manifest
from tests.processes import workers_of

_ON_NODE = Path(__file__).parent / "harness" / "on_node.sh"
API_ADDRESS = "10.250.0.1"


def on_node(node: str, *command: str) -> str:
    return subprocess.run([_ON_NODE, node, *command], capture_output=True, text=True, check=True).stdout


def node_processes(cluster: Cluster, node: str) -> list[psutil.Process]:
    return psutil.Process(int((cluster.state / node / "unshare.pid").read_text())).children(recursive=True)


def daemon(cluster: Cluster, node: str, program: str) -> psutil.Process:
    for process in node_processes(cluster, node):
        with suppress(psutil.Error):
            if process.cmdline()[:1] == [program]:
                return process
    raise LookupError(f"{program} does not run on {node}")


def main_process(cluster: Cluster, pod: Manifest) -> psutil.Process:
    """The first process of its first container."""
    container = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
    inside = []
    for process in node_processes(cluster, pod["spec"]["nodeName"]):
        with suppress(OSError):
            if container in Path(f"/proc/{process.pid}/cgroup").read_text():
                inside.append(process)
    return inside[0]


def worker_process(cluster: Cluster, pod: Manifest) -> psutil.Process:
    return workers_of(main_process(cluster, pod).pid)[0]


@contextmanager
def frozen(process: psutil.Process) -> Iterator[None]:
    process.suspend()
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


@contextmanager
def dropping(node: str, *rules: str, chain: str = "PREROUTING") -> Iterator[None]:
    """Packets that reach the node (or leave it, for OUTPUT) and match a rule vanish without a word."""
    try:
        for rule in rules:
            on_node(node, "iptables", "-t", "raw", "-A", chain, *rule.split(), "-j", "DROP")
        yield
    finally:
        for rule in rules:
            on_node(node, "iptables", "-t", "raw", "-D", chain, *rule.split(), "-j", "DROP")


@contextmanager
def api_server_down(cluster: Cluster) -> Iterator[None]:
    server = daemon(cluster, "n1", "kube-apiserver")
    command = server.cmdline()
    server.kill()
    try:
        server.wait(30)
        yield
    finally:
        with (cluster.state / "n1" / "apiserver.log").open("a") as log:
            subprocess.run([_ON_NODE, "n1", "setsid", "-f", *command], stdout=log, stderr=log, check=True)
        cluster.wait_for(lambda: cluster.kubectl("get", "--raw", "/readyz"), 180, "the API server")


def quiet_ports(process: psutil.Process, seconds: float) -> list[str]:
    """The local ports of its connections to the API server on which it has sent nothing for this long."""
    command = [
        "nsenter",
        f"--net=/proc/{process.pid}/ns/net",
        "ss",
        "-Htnio",
        "--oneline",
        "dport",
        "=",
        ":443",
    ]
    rows = [row.split() for row in subprocess.check_output(command, text=True).splitlines()]
    return [
        row[3].rpartition(":")[2]
        for row in rows
        if any(word.startswith("lastsnd:") and int(word[8:]) > 1000 * seconds for word in row)
    ]
