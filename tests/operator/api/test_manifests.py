import json

import pytest
import yaml

from hotseat_operator.api.codegen.crds import files
from hotseat_operator.api.manifests import read_manifests
from tests.operator.api.cases import BAD, FORMS, GOOD
from tests.operator.commands import hotseat
from tests.operator.resources import manifest
from tests.processes import ROOT

PLAIN = yaml.safe_dump(manifest())


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "m.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_manifests([tmp_path])

    return read


@pytest.mark.parametrize("path", files())
def test_the_generated_crds_are_not_stale(path):
    assert (ROOT / path).read_text() == files()[path], "run `make generate`"


@pytest.mark.parametrize("spec", GOOD, ids=str)
def test_a_good_manifest_is_taken_and_so_is_what_validate_prints_of_it(read, spec):
    (model,) = read(yaml.safe_dump(manifest(**spec))).models
    (again,) = read(yaml.safe_dump(model.with_defaults())).models
    assert again.with_defaults() == model.with_defaults()


@pytest.mark.parametrize(("spec", "field"), BAD, ids=str)
def test_a_bad_manifest_is_refused_by_the_name_of_its_field(read, spec, field):
    found = read(yaml.safe_dump(manifest(**spec)))
    assert found.models == []
    assert field in found.errors[0].partition("ModelDeployment")[2]


@pytest.mark.parametrize(
    "content",
    [
        f"---\n# nothing\n---\n{PLAIN}---\n",
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.encode("utf-16"),
        json.dumps(manifest(), indent="\t"),
        json.dumps({"apiVersion": "v1", "kind": "List", "items": [manifest()]}),
        f"apiVersion: v1\nkind: Secret\nmetadata: {{name: hf}}\n---\n{PLAIN}",
        yaml.safe_dump(manifest() | {"status": {"anything": 1}}),
    ],
    ids=[
        "empty documents",
        "BOM and CRLF",
        "UTF-16",
        "JSON with tabs",
        "List",
        "other kinds",
        "with a status",
    ],
)
def test_a_file_as_people_save_it_reads_the_same(read, content):
    found = read(content)
    assert (found.errors, found.models) == ([], read(PLAIN).models)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (
            PLAIN + "  maxModelLength: 1\n",
            "unknown field spec.maxModelLength; did you mean spec.maxModelLen?",
        ),
        (PLAIN + "  maxWait: 1s\n", "did you mean spec.sharing.maxWait?"),
        (PLAIN + "  max_model_len: 9\n", "did you mean spec.maxModelLen?"),
        (PLAIN + "\tdtype: auto\n", "line 8: not valid YAML"),
        (PLAIN.replace("namespace:", "namspace:"), "unknown field metadata.namspace"),
        (PLAIN.replace("v1alpha1", "v1"), "apiVersion must be 'hotseat.dev/v1alpha1'"),
        (f"{PLAIN}---\n{PLAIN}", "default/m is defined twice"),
        (PLAIN + "  maxModelLen: 0x_\n", "not valid YAML"),
        (PLAIN + "  gpu: {maxMemory: 1.5}\n", "must be a size"),
        (PLAIN + "  podTemplate: {spec: {containers: {name: engine}}}\n", "spec.containers must be a list"),
        (PLAIN + "  podTemplate: {spec: [{containers: []}]}\n", "podTemplate.spec must be a mapping"),
        ("just words", "has no kind"),
        ("", "no ModelDeployment found"),
    ],
)
def test_a_mistake_is_explained(read, content, words):
    assert words in read(content).errors[0]


def test_validate_prints_the_defaults_or_fails(tmp_path):
    good = hotseat(
        "validate",
        "-f",
        "-",
        "-o",
        "json",
        input=yaml.safe_dump(manifest(sharing={"maxWait": "30m"})),
    )
    spec = json.loads(good.stdout)["items"][0]["spec"]
    assert (spec["servedNames"], spec["replicas"], spec["sharing"]["timeout"]) == (["m"], 1, "60m")
    bad = hotseat("validate", "-f", ROOT / "examples", tmp_path / "absent.yaml")
    assert (bad.exit_code, bad.stdout) == (1, "")
    assert "absent.yaml: No such file" in bad.stderr


@pytest.mark.parametrize("form", FORMS)
def test_a_file_gets_the_verdict_that_kubectl_gives(tmp_path, form):
    content, good = FORMS[form]
    (file := tmp_path / "models.yaml").write_bytes(content)
    found = read_manifests([file])
    assert (not found.errors) == good
    assert any("line 7: model is set again" in note for note in found.notes) == (form == "a key set twice")
