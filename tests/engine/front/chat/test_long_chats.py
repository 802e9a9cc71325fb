"""A chat of very many messages costs little if it cannot fit, and its template can be stopped."""

import threading

import pytest

from hotseat_engine.front.inputs import render_limit
from hotseat_engine.front.inputs.overlong_chat import cannot_fit
from hotseat_shared.http.refusal import Refusal
from tests.engine.front.chat.agent import Model, template
from tests.engine.front.chat.test_history import ASK, NAMES, calling, result, says

TALK = [ASK, *[says("assistant", "."), says("user", ".")] * 150]
WORK = [ASK, *[calling("a"), result("a", "")] * 150]


def bound_and_length(model, messages, **body):
    turn = model.ask(messages, **body)
    length = len(model.tokenizer.encode(turn.prompt, special=False))
    return lambda context: cannot_fit(turn.request.prompt, model.format, context), length


@pytest.mark.parametrize("name", NAMES)
def test_a_chat_is_refused_unrendered_only_if_it_cannot_fit(plain, name):
    model = Model(plain, template(name))
    for messages in TALK, WORK:
        refused, length = bound_and_length(model, messages, tools=[])
        assert (refused(length), refused(length // 4)) == (False, True)


@pytest.mark.parametrize(
    ("shown", "variables"),
    [("messages[-100:]", {}), ("messages[-(keep or 9999):]", {"keep": 3}), ("messages", {})],
)
def test_messages_and_reasoning_that_a_template_drops_do_not_count(plain, shown, variables):
    model = Model(
        plain, "{% for m in " + shown + " %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}{% endfor %}"
    )
    messages = [ASK, *[says("assistant", "Hm. " * 99 + "</think>"), ASK] * 300]
    refused, length = bound_and_length(model, messages, tools=[], chat_template_kwargs=variables)
    assert not refused(length)


def test_a_template_is_stopped_when_its_time_is_up(plain, monkeypatch):
    monkeypatch.setattr(render_limit, "MOST_SECONDS", 0)
    model = Model(plain, "{% for a in messages %}{% for b in messages %}{{ b.role }}{% endfor %}{% endfor %}")
    limit = render_limit.render_limit(model.tokenizer, threading.Event(), "messages")
    with pytest.raises(Refusal, match="send fewer messages"), limit:
        model.ask(TALK)
