"""A real model calls tools, through the official client's helpers."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.models import GRANITE_350M
from tests.processes import engine_alone


class Weather(BaseModel):
    """Get the current weather in a city."""

    city: str


class Light(BaseModel):
    """Switch the light."""

    state: Literal["on", "off"]


TOOLS = [
    openai.pydantic_function_tool(Weather, name="get_weather"),
    openai.pydantic_function_tool(Light, name="light"),
]
QUESTION = [{"role": "user", "content": "What is the weather in Boston?"}]
REQUEST = {"model": "m", "messages": QUESTION, "tools": TOOLS, "temperature": 0, "max_tokens": 48}


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    flags = ["--device=cpu:1Gi", "--max-model-len=1024", "--enable-auto-tool-choice"]
    with engine_alone(tmp_path_factory.mktemp("tools"), GRANITE_350M, *flags) as engine:
        yield engine.api.chat.completions


def test_it_chooses_a_tool_and_then_answers_from_the_result(chats):
    choice = chats.parse(**REQUEST).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, call.function.parsed_arguments) == ("get_weather", Weather(city="Boston"))
    result = {"role": "tool", "tool_call_id": call.id, "content": "17 degrees"}
    answer = chats.create(
        **REQUEST | {"messages": [*QUESTION, choice.message, result], "max_tokens": 16}
    ).choices[0]
    assert ("17" in answer.message.content, answer.message.tool_calls) == (True, None)


def test_a_call_that_no_grammar_holds_is_recognized_in_a_stream(chats):
    loose = [tool | {"function": dict(tool["function"]) | {"strict": False}} for tool in TOOLS]
    with chats.stream(**REQUEST | {"tools": loose}) as stream:
        parts = [
            event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"
        ]
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert "".join(parts) == call.function.arguments
    assert json.loads(call.function.arguments) == {"city": "Boston"}


LIGHT = {"type": "function", "function": {"name": "light"}}


@pytest.mark.parametrize(
    "choice", [LIGHT, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [LIGHT]}}]
)
def test_a_tool_that_is_demanded_is_called_whatever_was_asked(chats, choice):
    (call,) = (
        chats.parse(**REQUEST, tool_choice=choice, parallel_tool_calls=False).choices[0].message.tool_calls
    )
    assert isinstance(call.function.parsed_arguments, Light)


def test_none_is_called_when_none_is_wanted(chats):
    message = chats.create(**REQUEST | {"max_tokens": 6}, tool_choice="none").choices[0].message
    assert (message.tool_calls, "<tool_call>" in message.content) == (None, False)
