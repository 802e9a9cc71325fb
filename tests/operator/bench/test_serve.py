"""`hotseat bench serve` against set answers. tests/operator/local/test_keys.py has a real one."""

import json
import random
import threading
from collections import Counter
from unittest import mock

import pytest
from typer.testing import CliRunner

from hotseat_operator.bench.client import Failure, Streamed
from hotseat_operator.bench.prompts import Prompt, random_prompts, read_prompts
from hotseat_operator.bench.serve import Latency, Load, put_under_load, summed
from hotseat_operator.cli.main import app
from tests.standins.chatbot import END, KEY, ROLE, WORD, chatbot

CARDS = [{"id": "a"}, {"id": "b"}]
WHOLE = [ROLE, WORD, WORD, END, {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}]
CHAT = [{"role": "user", "content": "é\u2028"}]


def bench(url, *flags, input=None, **environment):
    arguments = ["bench", "serve", f"--url={url}", *flags]
    return CliRunner().invoke(app, arguments, input, env={"OPENAI_API_KEY": KEY} | environment)


def test_failures_are_counted_and_left_out_of_the_figures():
    with chatbot(CARDS, lambda number: {3: 503, 4: 503, 5: [WORD]}.get(number, WHOLE)) as (url, asked):
        result = bench(url, "-n", "10", "-c", "2", "--words=20", "--ignore-eos", "-o", "json")
    shown = json.loads(result.stdout)
    counts = [shown[name] for name in ("completed", "failures", "promptTokens", "outputTokens")]
    assert (result.exit_code, counts, list(shown["errors"].values())) == (1, [7, 3, 49, 21], [2, 1])
    assert "2 of the requests: model a: " in result.stderr
    prompts = {body["messages"][0]["content"] for body in asked[1:] if body["ignore_eos"]}
    assert [len(prompt.split()) for prompt in prompts] == [20] * 10


def test_it_keeps_as_many_requests_open_as_it_is_told_and_shows_its_progress():
    together = threading.Barrier(3, timeout=60)

    def answer(number):
        if number:
            together.wait()
        return [WORD, WORD, END]

    with chatbot(CARDS, answer) as (url, _):
        result = bench(url, "-n", "6", "-c", "3", TTY_COMPATIBLE="1", TERM="xterm")
    assert (result.exit_code, "6/6" in result.stderr) == (0, True)
    assert "12 chunks (the server counts no tokens)" in result.stdout


@pytest.mark.parametrize(
    ("flags", "sent"),
    [
        ([], {"temperature": 0}),
        (["--temperature=0.6"], {"temperature": 0.6}),
        (["--temperature=0.6", "--top-p=0.9"], {"temperature": 0.6, "top_p": 0.9}),
    ],
)
def test_it_samples_as_it_is_told_and_is_greedy_otherwise(flags, sent):
    with chatbot(CARDS, lambda _: WHOLE) as (url, asked):
        shown = json.loads(bench(url, "-n", "2", "-o", "json", *flags).stdout)
    assert [{name: body[name] for name in body.keys() & {"temperature", "top_p"}} for body in asked] == [
        sent
    ] * 3
    assert (shown["temperature"], shown["topP"]) == (sent["temperature"], sent.get("top_p"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--top-p=0.9"], "add a --temperature"),
        (["--temperature=1", "--top-p=0"], "--top-p is 0"),
        (["--temperature=1", "--top-p=90"], "--top-p is 90"),
        (["--temperature=-1"], "--temperature is -1"),
        (["--temperature=nan"], "--temperature is nan"),
    ],
)
def test_sampling_that_makes_no_sense_is_refused_before_any_request(flags, words):
    with chatbot(CARDS, lambda _: WHOLE) as (url, asked):
        result = bench(url, *flags)
    assert (result.exit_code, words in result.stderr, asked) == (1, True, [])


async def test_a_rate_spaces_the_requests_at_random():
    client, load = mock.AsyncMock(), Load(["a"], 1000, None, 50.0, 1, ignore_eos=False, chat=True)
    client.stream.return_value = Streamed([1.0], 1.0, 1, 1)
    chance = random.Random(0)
    with (
        mock.patch("asyncio.sleep") as sleep,
        mock.patch("time.perf_counter", side_effect=[0.0] * 1001 + [1.0]),
    ):
        await put_under_load(client, load, random_prompts(1, chance), chance, lambda: None)
    due = [call.args[0] for call in sleep.call_args_list]
    assert (due[0], due[-1]) == (0, pytest.approx(1000 / 50, rel=0.1))


def test_ttft_tpot_itl_and_throughput_have_their_usual_definitions():
    answers = [Streamed([1.0, 2.0, 4.0], 4.0, 10, 4), Streamed([3.0], 3.0, 10, 1)]
    result = summed(Load(["a"], 2, 1, None, 4, ignore_eos=False, chat=True), answers, Counter(), 5.0)
    assert (result.ttft_seconds, result.e2e_seconds) == (Latency(2, 1, 3, 3, 3), Latency(3.5, 3, 4, 4, 4))
    assert (result.tpot_seconds, result.itl_seconds) == (Latency(1, 1, 1, 1, 1), Latency(1.5, 1, 2, 2, 2))
    rates = (result.requests_per_second, result.output_tokens_per_second, result.total_tokens_per_second)
    assert rates == (0.4, 1, 5)


def test_each_line_is_sent_to_the_models_in_turn():
    lines = '{"prompt": "one", "output_tokens": 5}\n"two"\n'
    with chatbot(CARDS, lambda _: WHOLE) as (url, asked):
        result = bench(url, "--prompts=-", "--completions", "-c", "1", "-m", "b", "-m", "a", input=lines)
    sent = [(body["model"], body["prompt"], body["max_tokens"]) for body in asked[2:]]
    assert (result.exit_code, sent) == (0, [("b", "one", 5), ("a", "two", 128)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_may_come_from_windows_or_from_a_batch(tmp_path, encoding):
    lines = [{"messages": CHAT}, {"custom_id": "1", "body": {"messages": CHAT, "max_tokens": 3}}]
    text = "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / "a", chat=True) == [Prompt(CHAT), Prompt(CHAT, 3)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"\n", "holds no prompt"),
        (b'"caf\xe9"', "save it as UTF-8"),
        (b'"a"\n{"prompt": ', "line 2: "),
        (b'{"text": "a"}', "line 1: it needs either prompt or messages"),
        (b'{"prompt": "a", "max_tokens": 0}', "max_tokens"),
        (b'{"messages": [{}]}', "cannot be sent with --completions"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, content, words):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(Failure, match=words):
        read_prompts(tmp_path / "a", chat=False)
