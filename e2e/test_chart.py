"""What the chart's values make, as helm renders it and as the API server takes it."""

import json
import os
import shutil
import subprocess

import pytest
import yaml

from e2e.cluster import CommandFailed
from e2e.product import CHART, NAMESPACE, ROOT

ZONE = "topology.kubernetes.io/zone"
ON_LINUX = {"key": "kubernetes.io/os", "operator": "In", "values": ["linux"]}
AFFINITY = {
    "nodeAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": {
            "nodeSelectorTerms": [{"matchExpressions": [ON_LINUX]}]
        }
    }
}
VALUES = {
    "commonLabels": {"cost-centre": 12345678, "app.kubernetes.io/name": "other"},
    "commonAnnotations": {"owner": 'ML: "platform" #1\nfloor 2'},
    "operator": {"affinity": AFFINITY, "podLabels": {"audited": True}},
    "agent": {"priorityClassName": "hotseat-critical", "podAnnotations": {"scrape": False}},
    "engine": {"podLabels": {"tier": 1}},
    "gateway": {
        "topologySpreadConstraints": [{"topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule"}],
        "serviceAnnotations": {"idle-timeout": 3600},
        "ingress": {
            "enabled": True,
            "host": "*.llm.example.com",
            "tlsSecret": "llm-tls",
            "annotations": {"nginx.ingress.kubernetes.io/proxy-read-timeout": 7200},
        },
    },
}


def render(cluster, values, chart=CHART):
    """The objects by `Kind/name`, without the CRDs."""
    file = cluster.scratch / "rendered-values.json"
    file.write_text(json.dumps(values | {"crds": {"enabled": False}}))
    text = cluster.helm("template", "hotseat", chart, "-n", NAMESPACE, "--kube-version=1.30.0", "-f", file)
    objects = filter(None, yaml.load_all(text, yaml.CSafeLoader))
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in objects}


@pytest.fixture(scope="module")
def made(cluster):
    return render(cluster, VALUES)


def template(made, name):
    return made[name]["spec"]["template"]


def test_the_api_server_takes_every_optional_value(cluster, made, namespace):
    kinds = ("Deployment", "DaemonSet", "Service", "Ingress", "Job")
    objects = [
        each | {"metadata": each["metadata"] | {"namespace": namespace}}
        for each in made.values()
        if each["kind"] in kinds
    ]
    file = cluster.scratch / "rendered.json"
    file.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))
    said = cluster.kubectl("create", "--dry-run=server", "--validate=strict", "-f", file)
    assert said.count("created (server dry run)") == len(objects) == 6


def test_labels_and_annotations_reach_every_object_as_text_and_change_no_selector(made):
    pods = [each["spec"]["template"] for each in made.values() if "template" in each.get("spec", {})]
    for each in [*made.values(), *pods]:
        assert each["metadata"]["labels"]["cost-centre"] == "12345678"
        assert each["metadata"]["annotations"]["owner"] == VALUES["commonAnnotations"]["owner"]
    operator = template(made, "Deployment/hotseat-operator")
    selector = made["Deployment/hotseat-operator"]["spec"]["selector"]["matchLabels"]
    assert selector.items() | {("audited", "true")} <= operator["metadata"]["labels"].items()
    assert template(made, "DaemonSet/hotseat-agent")["metadata"]["annotations"]["scrape"] == "false"
    assert made["Service/hotseat-gateway"]["metadata"]["annotations"]["idle-timeout"] == "3600"
    settings = json.loads(operator["spec"]["containers"][0]["args"][1])
    assert {"tier": "1", "cost-centre": "12345678"}.items() <= settings["engine"]["podLabels"].items()


def test_pods_get_their_priority_affinity_and_spread(made):
    operator, gateway = (template(made, f"Deployment/hotseat-{part}") for part in ("operator", "gateway"))
    assert made[f"PriorityClass/{operator['spec']['priorityClassName']}"]["value"] > 0
    assert "priorityClassName" not in gateway["spec"]
    assert operator["spec"]["affinity"] == made["Pod/hotseat-test"]["spec"]["affinity"] == AFFINITY
    (spread,) = gateway["spec"]["topologySpreadConstraints"]
    assert (spread["topologyKey"], spread["whenUnsatisfiable"]) == (ZONE, "DoNotSchedule")
    assert spread["labelSelector"] == made["Deployment/hotseat-gateway"]["spec"]["selector"]


def test_an_ingress_has_tls_and_suits_streams_and_uploads(made):
    ingress = made["Ingress/hotseat-gateway"]
    assert ingress["spec"]["tls"] == [{"hosts": ["*.llm.example.com"], "secretName": "llm-tls"}]
    nginx = {name.rpartition("/")[2]: value for name, value in ingress["metadata"]["annotations"].items()}
    assert (nginx["proxy-buffering"], nginx["proxy-read-timeout"]) == ("off", "7200")
    assert int(nginx["proxy-body-size"].removesuffix("m")) > 200


def test_a_route_has_no_time_limit(cluster):
    parents = [{"name": "public", "namespace": "edge", "sectionName": "https"}]
    made = render(cluster, {"gateway": {"httpRoute": {"enabled": True, "parentRefs": parents}}})
    route = made["HTTPRoute/hotseat-gateway"]["spec"]
    (rule,), (port,) = route["rules"], made["Service/hotseat-gateway"]["spec"]["ports"]
    assert (route["parentRefs"], rule["timeouts"]) == (parents, {"request": "0s"})
    assert rule["backendRefs"][0]["port"] == port["port"]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"gateway": {"ingress": {"enabled": True}}}, "gateway.ingress.host must"),
        ({"gateway": {"ingress": {"host": "https://llm.example.com"}}}, "host"),
        ({"gateway": {"httpRoute": {"enabled": True}}}, "must name a Gateway"),
        ({"engine": {"resources": {"limits": {"memory": "8GB"}}}}, "8GB"),
    ],
)
def test_a_wrong_value_is_named(cluster, values, words):
    with pytest.raises(CommandFailed, match=words):
        render(cluster, values)


def test_an_upgrade_may_reuse_values_that_lack_the_later_ones(cluster, tmp_path):
    """`--reuse-values` renders the new templates with the old chart's defaults."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    released = (ROOT / "tests/released/cd89097/surface.txt").read_text().splitlines()
    old = {name: part for name, part in values.items() if f"value .{name}" in released}
    for name in ("operator", "agent", "gateway"):
        old[name] = {key: value for key, value in old[name].items() if f"value .{name}.{key}" in released}
    assert "engine" not in old and "ingress" not in old["gateway"]
    (chart / "values.yaml").write_text(json.dumps(old))
    assert "Deployment/hotseat-operator" in render(cluster, {}, chart)


def test_a_released_chart_names_the_released_images(cluster, tmp_path):
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["version"] + "-rc.1"
    command = [ROOT / ".ci" / "release", "pack", f"v{version}", "registry.example.com/Team"]
    subprocess.run(command, check=True, env=os.environ | {"DIST": str(tmp_path)})
    operator = render(cluster, {}, tmp_path / f"hotseat-{version}.tgz")["Deployment/hotseat-operator"]
    (container,) = operator["spec"]["template"]["spec"]["containers"]
    images = json.loads(container["args"][1])["images"]
    assert container["image"] == f"registry.example.com/team/hotseat-operator:{version}"
    assert images["engine"] == f"registry.example.com/team/hotseat-engine:{version}"
    assert operator["metadata"]["labels"]["app.kubernetes.io/version"] == version
