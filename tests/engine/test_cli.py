"""`hotseat-engine size`, and how `serve` refuses to start."""

import contextlib
import json
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest
from huggingface_hub import constants

from hotseat_engine import cli
from tests.processes import engine_alone, free_port, run
from tests.standins.hub import COMMIT, TOKEN, hub


@pytest.fixture
def size(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, where the hub's client has already read its settings."""

    def size(endpoint, *arguments, token=""):
        files = endpoint + constants.HUGGINGFACE_CO_URL_TEMPLATE.removeprefix(constants.ENDPOINT)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setenv("HF_TOKEN", token)
        monkeypatch.setattr(sys, "argv", ["hotseat-engine", "size", *arguments])
        capsys.readouterr()
        failed = False
        try:
            cli.main()
        except SystemExit as exit:
            failed = exit.code.startswith("hotseat-engine: error: ")
        return failed, json.loads(capsys.readouterr().out)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(cli, "_importing_without_torch", contextlib.nullcontext)
    return size


def test_size_resolves_the_revision_and_downloads_no_weights(tiny_model, tmp_path):
    arguments = ["hf://org/gated", "--max_model_len", "100", "--dtype=half", "--kv_offloading_size=.5"]
    homes = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    with hub(tiny_model) as (endpoint, sent):
        result = run("hotseat-engine", "size", *arguments, HF_ENDPOINT=endpoint, HF_TOKEN=TOKEN, **homes)
    status, sizing = result.returncode, json.loads(result.stdout)
    assert (status, sizing["size"]["revision"], sizing["size"]["dtype"]) == (0, COMMIT, "float16")
    assert sent == ["config.json"]
    cpu, cuda = sizing["size"]["cpu"], sizing["size"]["cuda"]
    assert cpu["weights"] == pytest.approx((tiny_model / "model.safetensors").stat().st_size / 2, rel=0.05)
    assert (cpu["max_model_len"], cpu["block_bytes"]) == (100, 16 * 2 * 2 * 16 * 2)
    assert cpu["host_kv"] == cuda["host_kv"] == 2**29
    assert cuda["overhead"] > 2**30 > cpu["overhead"]


def test_size_exits_with_1_and_its_reason_when_it_cannot(tiny_model, tmp_path):
    with hub(tiny_model) as (endpoint, _):
        result = run("hotseat-engine", "size", "org/gated", HF_ENDPOINT=endpoint, HF_HOME=str(tmp_path))
    assert (result.returncode, json.loads(result.stdout)["problem"]["reason"]) == (1, "ModelGated")


@pytest.mark.parametrize(
    ("arguments", "reason", "words"),
    [
        (["org/gated"], "ModelGated", "hfTokenSecretRef"),
        (["org/unknown"], "ModelNotFound", "org/unknown"),
        (["org/open", "--revision=v9"], "RevisionNotFound", "v9"),
        (["org/open", "--max-model-len=5000"], "InvalidArguments", "4096"),
    ],
)
def test_size_says_why_it_cannot(tiny_model, size, arguments, reason, words):
    with hub(tiny_model) as (endpoint, _):
        failed, sizing = size(endpoint, *arguments)
    assert (failed, sizing["problem"]["reason"], sizing["problem"]["transient"]) == (True, reason, False)
    assert words in sizing["problem"]["message"]


def test_without_the_hub_a_whole_cached_copy_serves_and_a_part_is_worth_another_try(
    tiny_model, tmp_path, size
):
    with hub(tiny_model) as (endpoint, _):
        size(endpoint, "org/gated", token=TOKEN)
        with engine_alone(
            tmp_path, "org/open", "--device=cpu:8Mi", HF_ENDPOINT=endpoint, HF_HUB_CACHE=str(tmp_path)
        ):
            pass
    assert size(endpoint, "org/open")[1]["size"]["revision"] == COMMIT
    _, sizing = size(endpoint, "org/gated", f"--revision={COMMIT}")
    assert (sizing["problem"]["reason"], sizing["problem"]["transient"]) == ("DownloadFailed", True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--quantization", "gguf"], "gguf is not supported. Use a release in fp8"),
        (["-q", "awq"], "is not quantized. Only fp8 can be made as a model loads"),
        (["--kv-transfer-config", "{}"], "--kv-transfer-config is not supported: use --kv-offloading-size"),
        (["--kv-offloading-size=4Gi"], "'4Gi' is not a number of GiB"),
        (["--kv-offloading-size=999999"], "its unit is GiB"),
        (["--no-such-flag"], "--no-such-flag is not supported"),
        (["--max-num-seqs=0"], "--max-num-seqs: '0' is not a whole number above 0"),
        (["--device=cpu:9MB"], "'9MB' is not a size"),
        (["--device=cpu:1Mi"], "needs 2Mi on its device, and has 1Mi"),
        (["--device=cuda:99"], "cuda:99"),
    ],
)
def test_serve_refuses_in_one_line(tiny_model, tmp_path, flags, words):
    result = run(
        "hotseat-engine", "serve", tiny_model, f"--port={free_port()}", f"--state-dir={tmp_path}", *flags
    )
    assert result.returncode in (1, 2)
    assert words in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_serve_refuses_a_port_in_use_and_a_newer_state_folder(tiny_model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = ["serve", tiny_model, f"--port={taken.getsockname()[1]}", f"--state-dir={tmp_path}"]
        assert "Address already in use" in run("hotseat-engine", *arguments).stderr
        assert (tmp_path / "format").read_text() == "1\n"
        (tmp_path / "format").write_text("2\n")
        assert "has format 2, and this version reads 1" in run("hotseat-engine", *arguments).stderr


WITHOUT_THE_EXTRA = """
import sys
sys.modules.update(dict.fromkeys(["fastapi", "huggingface_hub", "numpy", "torch", "transformers", "uvicorn"]))
from hotseat_engine.cli import main
main()
"""


@pytest.mark.parametrize("arguments", [["serve", "/model"], ["size", "/model"], ["selftest"]])
def test_without_the_extra_each_command_says_what_to_install(arguments):
    command = [sys.executable, "-c", WITHOUT_THE_EXTRA, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n"), "extra [engine]" in result.stderr) == (1, 1, True)
    if "size" in arguments:
        assert json.loads(result.stdout)["problem"]["transient"] is False, "`hotseat up` would try for ever"


@pytest.mark.parametrize("program", ["hotseat", "hotseat-engine"])
def test_each_command_tells_its_version(program):
    assert run(program, "--version").stdout == f"{program} {version('hotseat')}\n"
