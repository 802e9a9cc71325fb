"""Which of a model's replicas a conversation goes to."""

import contextlib
import json
from collections import Counter

import pytest

from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.gateway.directory import Addressee
from hotseat_operator.gateway.relay.balancer import Balancer
from hotseat_operator.gateway.relay.body import Body
from hotseat_operator.gateway.relay.conversation import conversation_of
from tests.operator.gateway.fleet import running
from tests.operator.resources import manifest

MARK = {"cache_control": {"type": "ephemeral"}}


def said(role, content):
    return {"role": role, "content": content}


def block(text, kind="text", **more):
    return [{"type": kind, "text": text, **more}]


def chat(topic):
    first = [said("system", "Be brief."), said("user", topic)]
    later = [first[0], said("user", block(topic)), said("assistant", "Yes."), said("user", "And?")]
    return {"messages": first}, {"messages": later}


def responses(topic):
    call = {"type": "function_call", "name": "f", "arguments": "{}", "call_id": "1"}
    later = [said("user", block(topic, "input_text")), call, said("user", "And?")]
    return {"instructions": "Be brief.", "input": topic}, {"input": later, "instructions": "Be brief."}


def messages(topic):
    def turn(number, *history):
        system = block(f"x-anthropic-billing-header: cch={number};") + block("Long rules. " * 3000, **MARK)
        return {"system": system, "messages": list(history)}

    later = said("user", topic), said("assistant", "Yes."), said("user", block("And?", **MARK))
    return turn(1, said("user", block(topic, **MARK))), turn(2, *later)


def document(topic):
    text = topic + " Größe €" * 100_000
    return {"messages": [said("user", text)]}, {
        "messages": [said("user", block(text)), said("assistant", "")]
    }


def completions(topic):
    return {"prompt": f"{topic} " * 60}, {"prompt": f"{topic} " * 60 + "and so on"}


def prompt(body):
    return Body.parse(json.dumps(body, ensure_ascii=False).encode()).prompt


def with_replicas(url="http://", **states):
    replicas = [{"pod": pod, "gpus": [], "state": state, "url": url + pod} for pod, state in states.items()]
    return manifest() | {"status": {"replicas": replicas}}


def target(**states):
    return Addressee(ModelDeployment.model_validate(with_replicas(**states)))


THREE = target(a="Awake", b="Awake", c="Awake")


@pytest.mark.parametrize("turns", [chat, responses, messages, document, completions])
def test_the_turns_of_a_conversation_share_a_digest_that_another_lacks(turns):
    first, later = (conversation_of(prompt(body)) for body in turns("cakes"))
    assert first.digest == later.digest != conversation_of(prompt(turns("boats")[0])).digest


def test_a_prompt_cache_key_tells_conversations_with_one_opening_apart():
    assert len({conversation_of(prompt({"input": "Hi", "prompt_cache_key": key})) for key in "ab"}) == 2


@pytest.mark.parametrize(
    "body",
    [
        b"{}",
        b'{"messages": 5, "input": [[1, 2]], "prompt": "short", "system": null}',
        b'{"messages": [null, {"role": "user"}]}',
        b'{"messages": [{"role": [], "content": "a"}]}',
        b'{"messages": [{"role": "user", "content": ' + b"[" * 400 + b"]" * 400 + b"}]}",
        b'{"messages": [], "temperature": NaN}',
    ],
)
def test_a_request_with_no_opening_goes_to_the_least_busy(body):
    balancer = Balancer()
    with balancer.sending_to("http://a"):
        assert balancer.ranked(THREE, Body.parse(body).prompt) == ["http://b", "http://c", "http://a"]


def test_conversations_are_spread_and_a_lost_replica_moves_only_its_own():
    prompts = [prompt(chat(f"topic {index}")[0]) for index in range(300)]
    before = [Balancer().ranked(THREE, each)[0] for each in prompts]
    after = [Balancer().ranked(target(b="Awake", a="Awake"), each)[0] for each in prompts]
    assert all(75 < count < 125 for count in Counter(before).values())
    assert all(new == old for new, old in zip(after, before, strict=True) if old != "http://c")


def test_an_awake_replica_goes_before_the_conversations_own():
    asked = prompt(chat("cakes")[0])
    own = Balancer().ranked(THREE, asked)[0]
    states = dict.fromkeys("abc", "Awake") | {own[-1]: "Asleep"}
    assert Balancer().ranked(target(**states), asked)[-1] == own


@pytest.mark.parametrize(("turn", "together"), [(0, 3), (1, 8)])
def test_one_opening_cannot_load_a_replica_far_beyond_its_share(turn, together):
    balancer, asked, chosen = Balancer(), prompt(chat("cakes")[turn]), []
    with contextlib.ExitStack() as still_open:
        for _ in range(60):
            chosen.append(balancer.ranked(THREE, asked)[0])
            still_open.enter_context(balancer.sending_to(chosen[-1]))
    assert chosen[: together + 1].count(chosen[0]) == together
    assert max(Counter(chosen).values()) <= 30


async def test_two_gateways_send_each_turn_to_the_same_replica():
    async def owner(fleet, body):
        return json.loads((await fleet.call("/v1/chat/completions", body=body))[1])["owner"]

    async with running() as one, running() as other:
        for fleet in (one, other):
            states = dict.fromkeys("abc", "Awake")
            fleet.put("ModelDeployment", with_replicas(f"{fleet.replicas_url}/default/", **states))
        conversations = [chat(f"topic {index}") for index in range(12)]
        firsts = [await owner(one, first) for first, _ in conversations]
        assert [await owner(other, later) for _, later in conversations] == firsts
        assert len(set(firsts)) == 3
