"""The gateway carries a request past the end of its engine, on another replica or on the replacement."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.asking import ask
from tests.crowd import crowd, held_crowd
from tests.operator.resources import manifest
from tests.processes import serving, wait_for, workers_of

# Steps are slowed, so that a stream still has tokens to generate when its engine is killed.
PACE = {"sleep": 0.04}


@pytest.fixture(scope="module")
def running(tmp_path_factory, tiny_model, saboteur):
    folder = tmp_path_factory.mktemp("up")
    model = manifest(model=str(tiny_model), replicas=2, drainTimeout="100ms", args=["--step-timeout=120"])
    (folder / "m.yaml").write_text(yaml.safe_dump(model))
    arguments = ["up", "-f", folder / "m.yaml", "--device=cpu:16Mi", "--device=cpu:16Mi"]
    with serving(folder, "hotseat", *arguments, **saboteur.environment) as up:
        yield up


@pytest.fixture
def up(running, saboteur):
    """With both replicas awake."""
    saboteur.plan()
    running.wait_until(
        lambda: [each["state"] for each in replicas(running) if each.get("url")] == ["Awake"] * 2
    )
    return running


def replicas(up):
    return json.loads(up.http("/status")[1])["models"][0]["replicas"]


def busy_front(up):
    url = wait_for(lambda: next((each["url"] for each in replicas(up) if each["requests"]), None))
    (front,) = up.descendants(f"--port={url.rpartition(':')[2]}")
    return front


def at_chunk(number, harm):
    return lambda count: count == number and harm()


@pytest.mark.parametrize("how", ["kill", "terminate"], ids=["killed", "out of time to drain"])
def test_a_stream_goes_on_on_another_replica(up, saboteur, how):
    expected = ask(up.api, 1, tokens=100)
    saboteur.plan(PACE)
    fronts = []

    def harm():
        fronts.append(busy_front(up))
        getattr(fronts[0], how)()

    def counted():
        return [up.metric("hotseat_gateway_tokens_total", kind=kind) for kind in ("prompt", "output")]

    prompt, output = counted()
    assert ask(up.api, 1, tokens=100, on_chunk=at_chunk(10, harm)) == expected
    assert not fronts[0].is_running()
    assert counted() == [prompt + expected.prompt_tokens, output + 100]


def test_choices_tool_calls_grammars_and_scores_go_on_after_a_crash_and_on_another_replica(up, saboteur):
    word = {"type": "string", "pattern": "^[a-zé]{60}$"}
    tool = {
        "name": "f",
        "parameters": {"properties": {"w": word}, "required": ["w"], "additionalProperties": False},
    }
    request = {
        "model": "m",
        "messages": [{"role": "user", "content": "a"}],
        "n": 2,
        "seed": 3,
        "logprobs": True,
    }
    request |= {
        "tools": [{"type": "function", "function": tool}],
        "tool_choice": "required",
        "frequency_penalty": 0.5,
    }
    request |= {"parallel_tool_calls": False, "stream_options": {"include_usage": True}}

    def answer(harms):
        with up.api.chat.completions.stream(**request) as stream:
            for count, _ in enumerate(event for event in stream if event.type == "chunk"):
                harms.get(count, lambda: None)()
            whole = stream.get_final_completion()
        calls = [
            (call.function.name, call.function.arguments)
            for each in whole.choices
            for call in each.message.tool_calls
        ]
        tokens = [[score.bytes for score in each.logprobs.content] for each in whole.choices]
        return calls, tokens, whole.usage.total_tokens

    expected, failovers = answer({}), up.metric("hotseat_gateway_failovers_total")
    assert [len(json.loads(arguments)["w"]) for _, arguments in set(expected[0])] == [60, 60]
    saboteur.plan({"sleep": 0.02})
    harms = {20: lambda: workers_of(busy_front(up).pid)[0].kill(), 110: lambda: busy_front(up).kill()}
    assert answer(harms) == expected
    assert up.metric("hotseat_gateway_failovers_total") == failovers + 1


def test_when_all_replicas_die_requests_wait_for_the_replacements(up, saboteur):
    def all_kinds(on_chunk=lambda count: None):
        with ThreadPoolExecutor(8) as pool:
            others = pool.map(lambda seed: ask(up.api, seed, tokens=90, stream=seed > 2), range(1, 8))
            return [ask(up.api, 0, tokens=90, on_chunk=on_chunk), *others]

    expected, failovers = all_kinds(), up.metric("hotseat_gateway_failovers_total")
    saboteur.plan(PACE)
    assert all_kinds(at_chunk(20, lambda: [front.kill() for front in up.descendants("serve")])) == expected
    assert up.metric("hotseat_gateway_failovers_total") >= failovers + 8


def test_the_gateways_marks_are_enough_to_resume_anywhere_even_without_a_seed(up):
    """Every break is tried, those inside a character or a would-be stop string too."""
    engine = type(up)(up.process, replicas(up)[0]["url"], up.log)

    def marked(body):
        runs = engine.http("/v1/completions", body, **{"Hotseat-Marks": "1"})[1].split("\n\n")[:-1]
        return [json.loads(run[6:]) if run.startswith(":mark") else run for run in runs]

    def events(runs):
        return [run.partition('"prompt_tokens_details"')[0] for run in runs if isinstance(run, str)]

    stops = [f"{letter}never" for letter in "abcdefghijklmnopqrstuvwxyz"]
    body = {"prompt": "a", "max_tokens": 40, "ignore_eos": True, "stop": stops, "stream": True}
    body |= {"stream_options": {"include_usage": True}}
    whole, resume = marked(body), {"origin": None, "choices": {0: {"tokens": (tokens := [])}}}
    for at, run in enumerate(whole[:-1]):
        if isinstance(run, dict):
            resume["origin"] = resume["origin"] or run["origin"]
            tokens += run["tokens"]
            assert events(marked(body | {"hotseat_resume": resume})) == events(whole[at:])
    assert len(tokens) > 20
    assert ":mark" not in up.http("/v1/completions", body | {"model": "m"})[1]
    assert engine.http("/v1/completions", body | {"prompt": "b", "hotseat_resume": resume})[0] == 409
    tokens[-1] = 999
    assert engine.http("/v1/completions", body | {"hotseat_resume": resume})[0] == 400


def test_a_stream_whose_tokens_have_no_text_is_kept_alive(up, saboteur):
    engine = type(up)(up.process, replicas(up)[0]["url"], up.log)
    saboteur.plan({"sleep": 0.5})
    unseen = {"prompt": "a", "logit_bias": {256: 100}, "ignore_eos": True, "max_tokens": 11, "stream": True}
    assert engine.http("/v1/completions", unseen)[1].startswith(": waiting")


async def test_1000_streams_are_open_at_once_and_each_gets_its_own_answer(up):
    prompts = [f"Question {number}" for number in range(8)]
    expected = [each.text for each in await crowd(up.url, prompts, 2)]
    assert len(set(expected)) > 1
    assert [each.text for each in await held_crowd(up, prompts * 125, 2)] == expected * 125


def test_a_body_that_cannot_be_decoded_is_a_400(up):
    assert up.http("/v1/completions", {"model": "m"}, **{"Content-Encoding": "gzip"})[0] == 400


def test_sigterm_lets_a_stream_finish_and_ctrl_c_does_not_wait_for_another(up, saboteur):
    expected = ask(up.api, 2, tokens=40)
    saboteur.plan(PACE)
    with ThreadPoolExecutor(1) as pool:
        endless = pool.submit(ask, up.api, 1, tokens=4000)
        busy_front(up)
        assert ask(up.api, 2, tokens=40, on_chunk=at_chunk(5, up.process.terminate)) == expected
        assert up.process.poll() is None
        up.process.send_signal(signal.SIGINT)
        assert up.process.wait(30) == 0
        assert endless.exception()
