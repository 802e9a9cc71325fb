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


def test_the_example_with_adapters_is_taken():
    (model,) = read_manifests([ROOT / "examples" / "adapters.yaml"]).models
    assert (model.spec.quantization, model.adapter_names) == ("fp8", ["sql", "support"])


def test_as_many_adapters_as_the_limit_are_taken_and_one_more_is_refused(read):
    adapters = [{"name": f"a{index}", "model": "org/a"} for index in range(257)]
    assert len(read(yaml.safe_dump(manifest(adapters=adapters[1:]))).models[0].adapter_names) == 256
    assert "spec.adapters may list at most 256" in read(yaml.safe_dump(manifest(adapters=adapters))).errors[0]


def test_an_adapters_unknown_field_gets_a_suggestion_from_among_its_own(read):
    errors = read(yaml.safe_dump(manifest(adapters=[{"name": "a", "path": "org/a"}]))).errors
    assert errors[-1].endswith("unknown field spec.adapters[0].path; did you mean spec.adapters[0].model?")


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


def doubling(levels, line):
    """Each level names the one before it nine times."""
    lines = (line.format(n, ", ".join([f"*a{n - 1}"] * 9)) for n in range(1, levels))
    return "a0: &a0 {x: y}\n" + "\n".join(lines)


def nested(depth):
    return '{"a": ' * depth + "1" + "}" * depth


PAST_A_LIMIT = {
    "aliases": (doubling(30, "a{0}: &a{0} [{1}]"), "line 6: with the alias *a4, aliases expand to more than"),
    "merges": (doubling(30, "a{0}: &a{0} {{<<: [{1}]}}"), "more than 200,000 values"),
    "aliases in many documents": ((doubling(5, "a{0}: &a{0} [{1}]") + "\n---\n") * 99, "200,000 values"),
    "a long text, repeated": (f"a: &a {'x' * 9999}\nb: [{'*a, ' * 999}]", "it expands to more than 8Mi"),
    "a loop": (
        PLAIN + "  podTemplate: &p {spec: *p}\n",
        "line 8: with the alias *p, its anchor holds itself",
    ),
    "a list of itself": ("&l {kind: List, items: [*l]}", "holds itself"),
    "depth": (f"{PLAIN}  podTemplate: {nested(300)}", "line 8: it is nested more than 100 deep"),
    "depth by aliases": (f"a: &a {nested(60)}\nb: {nested(60).replace('1', '*a')}", "more than 100 deep"),
    "brackets": ("[" * 100_000, "more than 100 deep"),
    "JSON with tabs": ("\t" + nested(101), "more than 100 deep"),
    "very deep JSON with tabs": ("\t" + nested(100_000), "more than 100 deep"),
    "size": (PLAIN + "#" * 2**23, "larger than 8Mi"),
    "values": (f"a: [{'1,' * 2**20}]", "more than 300,000 values"),
    "a list tagged as a mapping": (f"{PLAIN}  podTemplate: !!map [a]", "line 8: not valid YAML"),
    "a text tagged as a set": ("a: !!set b", "not valid YAML"),
    "a list tagged as a date": ("a: !!timestamp [b]", "not valid YAML"),
    "a wrong tag": ("a: !!bool maybe", "not valid YAML"),
}


@pytest.mark.parametrize("kind", PAST_A_LIMIT)
def test_a_file_past_a_limit_gets_one_line(read, kind):
    content, words = PAST_A_LIMIT[kind]
    (error,) = read(content).errors
    assert (words in error, "\n" in error) == (True, False), error


def test_a_file_that_never_ends_is_not_read_to_its_end():
    assert "larger than 8Mi" in hotseat("validate", "-f", "/dev/zero").stderr


def test_ordinary_anchors_and_merges_work_and_so_does_the_greatest_depth():
    items = f"""
kind: List
items:
- &first {json.dumps(manifest("a"))}
- {{<<: *first, metadata: {{name: b}}, spec: {{model: /m, podTemplate: {{spec: {nested(95)}}}}}}}
"""
    for output in ("text", "json"):
        assert hotseat("validate", "-f", "-", "-o", output, input=items).stdout.count("ModelDeployment") == 2
    assert "100 deep" in hotseat("validate", "-f", "-", input=items.replace(": 1}", ": [1]}")).stderr
