"""`hotseat up` with keys, and the commands that talk to it."""

import json
import os
import re
import signal
import subprocess

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from hotseat_operator.cli.keys import client_key, server_keys
from hotseat_operator.gateway.accounts.key_lines import Key
from tests.asking import ask
from tests.collector import collecting
from tests.flood import assert_passes_a_flood
from tests.operator.commands import hotseat
from tests.operator.local.machines import write
from tests.operator.resources import manifest
from tests.processes import Server, serving, wait_for

KEY = "open-sesame"
KEYS = f"team-sesame namespaces=team\n{KEY}\nother-sesame name=ann tpm=9000"


@pytest.fixture(scope="module")
def collector():
    with collecting() as endpoint_and_spans:
        yield endpoint_and_spans


@pytest.fixture(scope="module")
def up(tmp_path_factory, tiny_model, collector):
    folder = tmp_path_factory.mktemp("up")
    arguments = ["up", "-v", "-f", write(folder, manifest(model=str(tiny_model))), "--device=cpu:16Mi"]
    arguments += ["--otlp-traces-endpoint", collector[0]]
    with serving(folder, "hotseat", *arguments, HOTSEAT_API_KEY=KEYS, VLLM_API_KEY="old-sesame") as up:
        up.wait_until(lambda: "curl " in up.log.read_text())
        yield up


def test_bench_serve_measures_a_real_model_through_the_gateway(up):
    flags = ["--api-key", KEY, "-n", 12, "--rate=100", "--words=4", "--max-tokens=16", "--ignore-eos"]
    shown = json.loads(hotseat("bench", "serve", "--url", up.url, *flags, "-o", "json").stdout)
    assert (shown["completed"], shown["failures"], shown["outputTokens"]) == (12, 0, 12 * 16)
    assert 0 < shown["ttftSeconds"]["p50"] <= shown["e2eSeconds"]["p50"]


def test_an_engine_tokenizes_through_the_gateway(up):
    key = {"Authorization": f"Bearer {KEY}"}
    tokens = json.loads(up.http("/tokenize", {"prompt": "abc"}, **key)[1])["tokens"]
    assert json.loads(up.http("/detokenize", {"tokens": tokens}, **key)[1])["prompt"] == "abc"


def test_the_gateway_and_the_engine_log_a_request_under_one_id(up):
    up.http("/tokenize", {"prompt": "abc"}, **{"Authorization": f"Bearer {KEY}", "X-Request-Id": "mine"})
    up.wait_until(lambda: up.log.read_text().count("request mine: ") == 2)


def test_a_request_shows_in_the_log_the_usage_a_simulation_and_its_callers_trace(up, collector):
    trace, parent = "4b" * 16, "0f" * 8
    headers = {"traceparent": f"00-{trace}-{parent}-01", "X-Request-Id": "anns"}
    answer = ask(up.api.with_options(api_key="other-sesame"), 1, tokens=30, extra_headers=headers)

    tokens = f"{answer.prompt_tokens} prompt \\(\\d+ cached\\), 30 output"
    line = f"request anns: .*GPU wait .*queue .*prefill .*decode .*paused .*{tokens}"
    up.wait_until(lambda: len(re.findall(line, up.log.read_text())) == 2)

    usage = ["usage", "--url", up.url, "--api-key=other-sesame"]
    (row,) = json.loads(hotseat(*usage, "-o", "json").stdout)
    assert (row["key"], row["model"], row["requests"]) == ("ann", "m", 1)
    assert (row["promptTokens"], row["outputTokens"]) == (answer.prompt_tokens, 30)
    simulated = hotseat(
        "simulate", "--trace=-", "--gpus=1", "--weights=m=1Gi", input=hotseat(*usage, "--trace").stdout
    )
    assert simulated.exit_code == 0, simulated.stderr

    def spans():
        named = {span.name: span for span in collector[1] if span.trace == trace}
        return {"POST /v1/chat/completions", "llm_request"} <= named.keys() and named

    named = wait_for(spans)
    gateway, engine = named["POST /v1/chat/completions"], named["llm_request"]
    assert (gateway.parent, engine.parent, named["decode"].parent) == (parent, gateway.id, engine.id)
    assert gateway.start < named["prefill"].start < named["decode"].start < gateway.stop
    assert (gateway.attributes["hotseat.key"], gateway.attributes["gen_ai.usage.output_tokens"]) == (
        "ann",
        30,
    )


def test_one_scrape_has_the_gateways_series_and_the_engines(up):
    ask(up.api.with_options(api_key=KEY), 1, tokens=2)
    _, text = up.http("/metrics", Authorization=f"Bearer {KEY}", Accept="application/openmetrics-text")
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    (made,) = (sample for sample in samples if sample.name == "vllm:generation_tokens_total")
    counted = [
        sample.value
        for sample in samples
        if sample.labels.get("kind") == "output" and "_total" in sample.name
    ]
    assert (made.labels["model"], made.value) == ("default/m", sum(counted))


def test_a_light_key_passes_another_keys_flood(up):
    assert_passes_a_flood(up.api.with_options(api_key="other-sesame"), up.api.with_options(api_key=KEY))


def test_status_and_cordons_need_a_key_too(up):
    for command in (["status"], ["cordon", "cpu-0"]):
        refused = hotseat(*command, "--url", up.url, HOTSEAT_API_KEY="wrong")
        assert (refused.exit_code, "--api-key or HOTSEAT_API_KEY" in refused.stderr) == (1, True)
    assert "Awake" in hotseat("status", "--url", up.url, HOTSEAT_API_KEY=KEY).stdout
    assert hotseat("uncordon", "cpu-0", "--url", up.url, "--api-key", KEY).stdout == "cpu-0 uncordoned\n"


def test_only_a_key_that_may_cordon_may_change_models_or_read_their_logs(up):
    theirs = json.dumps(manifest("theirs", "team", replicas=0))
    for command in (["apply", "-f", "-"], ["delete", "m"], ["logs", "m"]):
        for key, words in [("wrong", "needs one of its keys"), ("team-sesame", "not limited to namespaces")]:
            refused = hotseat(*command, "--url", up.url, input=theirs, HOTSEAT_API_KEY=key)
            assert (refused.exit_code, words in refused.stderr) == (1, True)
    assert "[default/m-0] " in hotseat("logs", "m", "--url", up.url, HOTSEAT_API_KEY=KEYS).stdout


def test_no_engine_and_no_log_has_a_key(up):
    (front,) = up.descendants("serve")
    assert "sesame" not in str((front.environ(), front.cmdline(), up.log.read_text()))


def shell(command, keys):
    environment = os.environ | {"HOTSEAT_API_KEY": keys}
    return subprocess.run(
        command, shell=True, env=environment, capture_output=True, check=True
    ).stdout.decode()


def test_status_and_the_printed_curl_work_with_the_variable_that_up_was_given(up):
    assert "Awake" in hotseat("status", "--url", up.url, HOTSEAT_API_KEY=KEYS).stdout
    (curl,) = (line for line in up.log.read_text().splitlines() if "curl " in line)
    assert "choices" in shell(curl, KEYS)


def test_an_engine_answers_nobody_but_the_gateway(up):
    key = {"Authorization": f"Bearer {KEY}"}
    (model,) = json.loads(up.http("/status", **key)[1])["models"]
    (front,) = up.descendants("serve")
    (port,) = (flag.removeprefix("--port=") for flag in front.cmdline() if flag.startswith("--port="))
    engine, body = (
        Server(up.process, f"http://127.0.0.1:{port}", up.log),
        {"model": model["name"], "prompt": "a"},
    )
    for headers in ({}, key, {"Authorization": "Bearer old-sesame"}):
        assert engine.http("/v1/completions", body, **headers)[0] == 401


def test_sighup_lets_open_requests_finish_even_if_it_comes_twice(up):
    """This ends the module's `hotseat up`."""

    def hang_up(chunks):
        if chunks == 1:
            up.process.send_signal(signal.SIGHUP)
            wait_for(lambda: "SIGHUP: ending once" in up.log.read_text())
            up.process.send_signal(signal.SIGHUP)

    answer = ask(up.api.with_options(api_key=KEY), 1, tokens=400, on_chunk=hang_up)
    assert (answer.completion_tokens, up.process.wait(60)) == (400, 0)


@pytest.mark.parametrize(
    ("keys", "token"),
    [
        ("one", "one"),
        ("#one\n", "#one"),
        ("one two", "one two"),
        ("one namespaces=a,b", "one"),
        ("\n one \ntwo\n", "one"),
        ("\ufeffone\r\ntwo\r\n", "one"),
        ("# For a.\none\tnamespaces=a\r\ntwo namespaces=b", "one"),
        ("one\none namespaces=a\ntwo", "two"),
        ("one name=a\ntwo name=a rpm=5\nthree name=b", "three"),
    ],
)
def test_of_several_keys_the_commands_and_the_curl_take_the_one_that_reaches_most(monkeypatch, keys, token):
    monkeypatch.setenv("HOTSEAT_API_KEY", keys)
    taken, example = server_keys(None)
    assert client_key(keys) == shell(f'printf %s "{example.expression}"', keys).strip() == token
    assert Key.parse(token.encode()).digest in [key.digest for key in taken]
    assert Key.parse(b"# For a.") not in taken
    assert (example.expression == "$HOTSEAT_API_KEY") == (keys == token)


@pytest.mark.parametrize(("flags", "key"), [(["--api-key", " "], None), ([], "")])
def test_an_empty_key_never_means_an_open_gateway(tmp_path, flags, key):
    refused = hotseat(
        "up", "-f", write(tmp_path, manifest()), f"--state-dir={tmp_path}", *flags, HOTSEAT_API_KEY=key
    )
    assert (refused.exit_code, "is empty" in refused.stderr) == (1, True)


def test_a_misspelt_limit_is_refused_without_showing_its_key(tmp_path):
    refused = hotseat(
        "up", "-f", write(tmp_path, manifest()), f"--state-dir={tmp_path}", HOTSEAT_API_KEY=f"{KEY} ns=a"
    )
    assert (refused.exit_code, "namespaces=" in refused.stderr, KEY in refused.stderr) == (1, True, False)


def test_a_fault_in_a_manifests_args_does_not_show_the_key_among_them(tmp_path):
    refused = hotseat("validate", "-f", write(tmp_path, manifest(args=[f"--api-key={KEY}", "--port=1"])))
    assert ("must not hold" in refused.stderr, KEY in refused.stderr) == (True, False)
