"""Flags that are wrong: those of `hotseat`, and those that a manifest has for the engine."""

import subprocess
import sys

import pytest
import yaml

from tests.operator.commands import hotseat
from tests.operator.resources import manifest


def validate(*args):
    return hotseat("validate", "-f", "-", input=yaml.safe_dump(manifest(args=list(args))))


@pytest.mark.parametrize(
    ("line", "faults"),
    [
        (
            "up -f m.yaml --prot 80 --api_key=sesame -v --zzz",
            [
                "--prot; did you mean --port?",
                "--api_key; did you mean --api-key?",
                "--zzz; --help lists the options",
            ],
        ),
        ("bench serve --ulr u -rate 1", ["--ulr; did you mean --url?", "-rate; did you mean --rate?"]),
        ("--versoin status --wach", ["--versoin; did you mean --version?", "--wach; did you mean --watch?"]),
    ],
)
def test_all_unknown_flags_are_named_at_once_each_with_the_nearest_one(line, faults):
    refused = hotseat(*line.split())
    assert refused.stderr.splitlines() == [f"hotseat: error: no such option: {fault}" for fault in faults]
    assert refused.exit_code == 2


@pytest.mark.parametrize("line", ["-f --odd -ojson", "-f--odd", "--filename=--odd", "-f - -- --odd"])
def test_a_value_that_looks_like_a_flag_is_a_value(line):
    assert "--odd: No such file" in hotseat("validate", *line.split(), input="").stderr


def test_validate_names_each_of_the_args_that_the_engine_would_refuse():
    refused = validate("--max-num-seq=4", "--kernels", "fast", "--api-kye=$(KEY)", "--help")
    assert (refused.exit_code, refused.stdout) == (1, "")
    faults = [line.partition("-: ModelDeployment m: spec.args: ")[2] for line in refused.stderr.splitlines()]
    assert [fault.partition(" (choose")[0] for fault in faults] == [
        "--help would end the engine; leave it out",
        "--max-num-seq is not supported: did you mean --max-num-seqs?",
        "argument --kernels: invalid choice: 'fast'",
        "--api-kye is not supported: did you mean --api-key?",
    ]


@pytest.mark.parametrize(
    "args", [["--model=other"], ["stray"], ["--max-num-seqs 4"], ["--block-size=32"], ["--lora-modules=m=/a"]]
)
def test_validate_refuses_what_the_engine_would(args):
    assert validate(*args).exit_code == 1


def test_validate_passes_what_only_a_pod_knows_and_notes_what_has_no_effect():
    passed = validate("--max_num_seqs=$(SEQS)", "--chat-template", "/mounted/chat.jinja", "--seed=1")
    assert (passed.exit_code, "spec.args: --seed has no effect" in passed.stderr) == (0, True)


def test_validate_judges_args_without_the_engines_extra():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'numpy', 'fastapi']));"
        "from hotseat_operator.cli.main import main; main()"
    )
    given = yaml.safe_dump(manifest(args=["--enforce-eagre"]))
    command = [sys.executable, "-c", code, "validate", "-f", "-"]
    said = subprocess.run(command, input=given, capture_output=True, text=True).stderr
    assert "did you mean --enforce-eager?" in said
