"""Command lines that were written for vLLM."""

import sys
from unittest import mock

import pytest

from hotseat_engine import cli
from hotseat_engine.config.flag_values import SAMPLING_KEYS
from hotseat_engine.front.requests.defaults import Defaults


@pytest.fixture
def options(monkeypatch):
    def options(*arguments):
        monkeypatch.setattr(sys, "argv", ["hotseat-engine", "serve", *arguments])
        with mock.patch.object(cli, "_serve") as serve:
            cli.main()
        return serve.call_args.args[0]

    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    return options


def test_flags_that_change_nothing_are_passed_over_and_the_log_says_so(options, caplog):
    idle = "--disable_log_requests --seed 7 --block-size=16 --trust-remote-code -pp 1 --load-format auto"
    assert options("--uvicorn-log-level", "warning", "--model", "org/m", *idle.split()) == options("org/m")
    assert caplog.text.count("has no effect") == 7


@pytest.mark.parametrize(("text", "tokens"), [("4k", 4000), ("4K", 4096), ("25.6k", 25600), ("-1", None)])
def test_max_model_len_takes_vllms_suffixes_and_minus_one(options, text, tokens):
    assert options("m", "--max-model-len", text).max_model_len == tokens


def test_a_template_saved_on_windows_brings_no_stray_characters(options, tmp_path):
    (tmp_path / "chat.jinja").write_text("é\n{{ messages }}", encoding="utf-8-sig", newline="\r\n")
    assert options("m", "--chat-template", str(tmp_path / "chat.jinja")).chat_template == "é\n{{ messages }}"


def test_the_key_comes_from_the_flag_or_else_the_environment_and_is_never_shown(options, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    assert (options("m").api_key, options("m", "--api-key", "a_b", "c").api_key) == (["sesame"], ["a_b", "c"])
    assert "sesame" not in repr(options("m"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            ["--kv-transfer-config", "{}", "m"],
            "--kv-transfer-config is not supported: use --kv-offloading-size",
        ),
        (["m", "--block-size", "32"], "--block-size 32 is not supported: leave it out"),
        (["m", "--kv-cache-dtype=fp8_e5m2"], "fp8_e5m2 is not supported; use auto, or fp8"),
        (["m", "--lora-extra-vocab-size=256"], "merge the adapter"),
        (["m", "-pp", "2"], "use --tensor-parallel-size"),
        (["m", "-tp", "1000"], "at most 64 devices"),
        (["m", "--enable-eplb"], "experts stay"),
        (["m", "--speculative-config.method=ngram"], "one JSON object"),
        (["m", "--model", "n"], "name one model"),
        (["--api-key", "sesame", "m"], "name one model"),
        (["m", "--api-key", ""], "a key is empty"),
        (["m", "--api-key=a", "sesame"], "a value has no flag"),
        (["m", "--api-key sesame"], "write --api-key=VALUE"),
        (["m", "--hf-token=sesame"], "set HF_TOKEN"),
        (["m", "--api-key", "-sesame"], "--api-key=KEY"),
        (["m", "--chat-template=/absent"], "neither a template nor a file"),
        (["m", '--override-generation-config={"temp": 1}'], "it has temp, and takes: temperature"),
    ],
)
def test_a_bad_flag_is_refused_with_what_to_do_and_without_its_secrets(options, capsys, arguments, words):
    with pytest.raises(SystemExit, match="2"):
        options(*arguments)
    said = capsys.readouterr().err
    assert words in said
    assert "sesame" not in said


def test_every_fault_is_named_in_one_line_and_a_misspelt_flag_with_the_nearest_one(options, capsys):
    line = "m --max_model_length 4k --enable-eplb --port=x --api-kye=sesame --block-size 32 -host h --zzz"
    with pytest.raises(SystemExit, match="2"):
        options(*line.split())
    assert capsys.readouterr().err == (
        "hotseat-engine: error: --max-model-length is not supported: did you mean --max-model-len? "
        "--enable-eplb is not supported: leave it out; experts stay on the rank that loads them. "
        "argument --port: 'x' is not a whole number above 0. "
        "--api-kye is not supported: did you mean --api-key? "
        "--block-size 32 is not supported: leave it out; blocks hold 16 tokens. "
        "-host is not supported: did you mean --host? "
        "--zzz is not supported: leave it out, or see --help for the flags.\n"
    )


def test_the_note_on_the_flags_for_logs_says_that_each_request_gets_a_line(options, caplog):
    options("m", "--disable-log-requests")
    assert "the log has one line for each request" in caplog.text


def test_override_generation_config_takes_just_the_keys_that_a_model_has_defaults_for():
    assert set(SAMPLING_KEYS) == {*Defaults.model_fields, "max_new_tokens"}
