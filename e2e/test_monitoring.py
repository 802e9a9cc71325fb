"""The chart's PodMonitors, alerts and dashboard, with Prometheus on real metrics. It needs no cluster."""

import itertools
import json
import re
import subprocess
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml
from prometheus_client import start_http_server

from e2e.programs import program
from hotseat_operator.api.gpu_health import HealthSettings
from hotseat_operator.health.measured import MeasuredWatch
from tests.models import write_tiny_model
from tests.operator.local.machines import write
from tests.operator.resources import manifest
from tests.processes import ROOT, Server, free_port, serving

OPERATORS_OWN = "hotseat_operator_"


def output(name, *arguments):
    done = subprocess.run([program(name), *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def rendered(*flags):
    chart = ["hotseat", ROOT / "charts" / "hotseat", "--kube-version=1.34.0"]
    objects = filter(None, yaml.safe_load_all(output("helm", "template", *chart, *flags)))
    return {(each["kind"], each["metadata"]["name"].removeprefix("hotseat-")): each for each in objects}


@pytest.fixture(scope="module")
def chart():
    return rendered(
        *(f"--set=monitoring.{each}=true" for each in ("podMonitors", "alerts", "dashboard", "labels.ours"))
    )


@pytest.fixture(scope="module")
def dashboard(chart):
    return json.loads(chart["ConfigMap", "dashboard"]["data"]["hotseat.json"])


@pytest.fixture(scope="module")
def rules(chart):
    return [rule for group in chart["PrometheusRule", "alerts"]["spec"]["groups"] for rule in group["rules"]]


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """It scrapes a `hotseat up` that has served a stream, with its engine's series, and the agent's too."""
    folder, port = tmp_path_factory.mktemp("prometheus"), free_port()
    models = write(folder, manifest(model=str(write_tiny_model(folder / "m"))))
    watch = MeasuredWatch(HealthSettings(), lambda: None)
    agent, _ = start_http_server(0, "127.0.0.1", watch.metrics)
    with serving(folder, "hotseat", "up", "-f", models, "--device=cpu:16Mi") as up, agent:
        assert up.wait_until(lambda: up.http("/v1/completions", {"prompt": "a", "stream": True}))[0] == 200
        urls = [up.url, f"http://127.0.0.1:{agent.server_port}"]
        targets = [{"targets": [url.removeprefix("http://") for url in urls]}]
        job = {"job_name": "all", "scrape_interval": "1s", "static_configs": targets}
        (folder / "prometheus.yml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
        command = [program("prometheus"), f"--web.listen-address=127.0.0.1:{port}"]
        command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        with (
            (log := folder / "log").open("w") as file,
            subprocess.Popen(command, cwd=folder, stderr=file) as process,
        ):
            try:
                server = Server(process, f"http://127.0.0.1:{port}", log)
                server.wait_until(lambda: server.http("/-/ready")[0] == 200)
                server.wait_until(lambda: len(query(server, "sum_over_time(up[1m]) > 2")) == len(urls))
                yield server
            finally:
                process.kill()
                agent.shutdown()


def query(prometheus, expression):
    expression = re.sub(r"\$gpu|\$model", ".*", expression.replace("$__rate_interval", "1m"))
    code, text = prometheus.http("/api/v1/query?" + urlencode({"query": expression}))
    assert code == 200, text
    return json.loads(text)["data"]["result"]


def targets(dashboard):
    return [target for panel in dashboard["panels"] for target in panel.get("targets", [])]


def selectors(expression):
    return re.findall(r"(?:hotseat_|vllm:)\w+(?:\{.*?\})?", expression)


def test_none_of_it_is_installed_unless_asked_for(chart):
    assert {kind for kind, _ in chart.keys() - rendered().keys()} == {
        "PodMonitor",
        "PrometheusRule",
        "ConfigMap",
    }
    assert chart["PrometheusRule", "alerts"]["metadata"]["labels"]["ours"] == "true"
    assert chart["ConfigMap", "dashboard"]["metadata"]["labels"]["grafana_dashboard"] == "1"


@pytest.mark.parametrize(
    ("kind", "name"), [("Deployment", "operator"), ("Deployment", "gateway"), ("DaemonSet", "agent")]
)
def test_a_pod_monitor_names_its_pods_and_a_port_of_theirs(chart, kind, name):
    monitor, pod = chart["PodMonitor", name]["spec"], chart[kind, name]["spec"]["template"]
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    ports = [port["name"] for port in pod["spec"]["containers"][0].get("ports", [])]
    assert monitor["podMetricsEndpoints"][0]["port"] in ports


def test_the_alerts_are_sound_and_each_fires_for_its_cause(chart, rules, tmp_path):
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(chart["PrometheusRule", "alerts"]["spec"]))
    assert f"{len(rules)} rules found" in output("promtool", "check", "rules", tmp_path / "rules.yaml")
    cases = Path(__file__).with_name("alerts.yaml")
    output("promtool", "test", "rules", cases)
    for text in (cases.read_text(), (ROOT / "docs" / "monitor.md").read_text()):
        assert [rule["alert"] for rule in rules if rule["alert"] not in text] == []


def test_no_panel_lies_over_another(dashboard):
    places = [panel["gridPos"] for panel in dashboard["panels"]]
    cells = [
        cell
        for at in places
        for cell in itertools.product(range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"]))
    ]
    assert len(cells) == len(set(cells)) == 24 * (places[-1]["y"] + places[-1]["h"])


def test_each_panel_finds_series_that_have_its_legends_labels(dashboard, prometheus):
    for target in targets(dashboard):
        found = query(prometheus, target["expr"])
        # PodMonitors add these two.
        labels = set(re.findall(r"{{(\w+)}}", target["legendFormat"])) - {"namespace", "node"}
        assert OPERATORS_OWN in target["expr"] or (found and labels <= found[0]["metric"].keys()), target
    for variable in dashboard["templating"]["list"][1:]:
        assert variable["name"] in query(prometheus, *selectors(variable["query"]))[0]["metric"]


def test_each_alert_reads_series_that_exist(rules, prometheus):
    # Nothing has failed, so other answers stand in for those.
    read = {each.replace("5..", "2..") for rule in rules for each in selectors(rule["expr"])}
    assert [each for each in read if OPERATORS_OWN not in each and not query(prometheus, each)] == []


def test_the_operator_has_the_metrics_of_its_own_that_are_read(dashboard, rules):
    """It runs only in a cluster, so its source is searched."""
    source = "".join(file.read_text() for file in (ROOT / "operator").rglob("*.py"))
    read = {name for each in (*targets(dashboard), *rules) for name in selectors(each["expr"])}
    own = {re.sub("_(total|bucket)$", "", name) for name in read if name.startswith(OPERATORS_OWN)}
    assert (len(own), {name for name in own if name not in source}) == (4, set())
