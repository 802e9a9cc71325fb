"""Learns what a chat template accepts, by rendering small conversations with it.

A template may refuse a message or drop it in silence, so a trial passes only if all of its texts are shown.
"""

import re
from dataclasses import fields, replace
from typing import Any

from hotseat_engine.front.chat.history import Accepts, Message, fitted
from hotseat_engine.front.outputs.parsers.json_calls import HERMES
from hotseat_engine.front.requests.request import Function
from hotseat_engine.front.tokenizer import Tokenizer
from hotseat_shared.http.refusal import Refusal

_PARAMETERS = {"place": {"type": "string", "description": "A place."}}
FUNCTION = Function(
    "hotseat_probe", "A probe.", {"type": "object", "properties": _PARAMETERS, "required": ["place"]}
)
_ROLES = {"s": "system", "u": "user", "r": "tool"} | dict.fromkeys("aect", "assistant")
# Each trial is a conversation, with the traits that it tries. Of several sets, the first that passes holds.
# In a conversation, `e` is an empty reply, `c` a reply with a call, `cc` one with two, `t` one with reasoning
# and a call, and `r` a result.
_TRIALS: list[tuple[str, list[tuple[str, ...]]]] = [
    ("a u u a a u", [("any_order",)]),
    ("u e u", [("empty_replies",)]),
    ("s u a u", [("system",)]),
    ("s s u a s u", [("late_system",)]),
    (
        "u c r a u c r",
        [
            ("calls", "results"),
            ("calls", "arguments_as_text", "results"),
            ("calls",),
            ("calls", "arguments_as_text"),
            ("results",),
        ],
    ),
    ("u c r", [("any_ids",)]),
    ("u cc r r", [("parallel_calls",)]),
    ("s u c r", [("system_before_results",)]),
    ("u c r u c u", [("interruptions",)]),
    ("u a r", [("stray_results",)]),
    ("u t r", [(), ("thinking_parts",)]),
]
# A template that fails every trial needs something that they lack, so it gets the messages as they are.
_UNKNOWN = replace(
    Accepts(**{field.name: True for field in fields(Accepts)}),
    content_as_parts=False,
    tools=False,
    system_tools=False,
    calls=False,
    thinking_parts=False,
)


def probe(tokenizer: Tokenizer, *, with_tools: bool) -> Accepts:
    """Some templates show calls only beside tools, and some models have a template of its own for tools."""
    tools = [FUNCTION] if with_tools else []

    def passes(script: str, accepts: Accepts) -> bool:
        messages = conversation(script)
        prompt = rendered(tokenizer, messages, tools, accepts)
        texts = set(re.findall(r"Probed\d+", str(messages)))
        # A template that prints arguments or parts as Python does was written for text.
        if re.search(r"""'place': 'Probed\d+'|thinking['"]: .Probed""", prompt):
            return False
        return texts <= set(re.findall(r"Probed\d+", prompt)) and all(each.name in prompt for each in tools)

    starts = [
        Accepts(content_as_parts=parts, tools=own) for parts in (False, True) for own in (with_tools, False)
    ]
    accepts = next((each for each in starts if passes("u a u", each)), None)
    if accepts is None:
        offered = replace(_UNKNOWN, tools=True)
        return (
            offered if FUNCTION.name in rendered(tokenizer, conversation("s u"), tools, offered) else _UNKNOWN
        )
    for script, options in _TRIALS:
        tried = (replace(accepts, **dict.fromkeys(traits, True)) for traits in options)
        accepts = next((each for each in tried if passes(script, each)), accepts)
    if accepts.tools:
        offered, bare = replace(accepts, undescribed_tools=True), replace(FUNCTION, description=None)
        return offered if rendered(tokenizer, conversation("u"), [bare], offered) else accepts
    # The tools stay in the system message only if that keeps its role in every conversation.
    offered = replace(accepts, system_tools=True)
    kept = with_tools and accepts.system and accepts.system_before_results
    return offered if kept and passes("u", offered) else accepts


def conversation(script: str) -> list[Message]:
    """Each text is `Probed` and a number. The results have no ids, and so answer the calls in order."""
    messages = []
    for number, word in enumerate(script.split(), 1):
        message: Message = {"role": _ROLES[word[0]], "content": "" if word[0] in "ect" else f"Probed{number}"}
        if word == "t":
            message["reasoning"] = message["reasoning_content"] = f"Probed{number}"
        if word[0] in "ct":
            message["tool_calls"] = [_call(f"{number}0{at}") for at in range(len(word))]
        messages.append(message)
    return messages


def _call(number: str) -> dict[str, Any]:
    function = {"name": FUNCTION.name, "arguments": {"place": f"Probed{number}"}}
    return {"id": f"call_{number:0>24}", "type": "function", "function": function}


def rendered(
    tokenizer: Tokenizer, messages: list[Message], tools: list[Function], accepts: Accepts, **variables: Any
) -> str:
    """The prompt for a conversation, which is empty if the template refuses that."""
    messages, own = fitted(messages, tools, accepts, HERMES)
    try:
        return tokenizer.render(messages, {"add_generation_prompt": True} | own | variables)
    except Refusal:
        return ""


def shows_all(
    tokenizer: Tokenizer, messages: list[Message], tools: list[Function], variables: dict[str, Any]
) -> bool:
    """Whether the template takes messages of these roles in this order, and shows each text and the tools."""
    marked, marks = [], set()
    for number, message in enumerate(messages):
        content, mark = message["content"], f"Probed{number}"
        parts = isinstance(content, list)
        if content[-1]["text"] if parts else content:
            marks.add(mark)
            content = [{"type": "text", "text": mark}] if parts else mark
        marked.append(message | {"content": content})
    try:
        prompt = tokenizer.render(marked, variables)
    except Refusal:
        return False
    offered = not (tools and "tools" in variables) or tools[0].name in prompt
    return offered and marks <= set(re.findall(r"Probed\d+", prompt))
