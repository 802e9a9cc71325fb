"""A real model under `hotseat up` runs tool loops with the official clients, and with openai-agents."""

import json

import anthropic
import pytest
from pydantic import BaseModel

from tests.engine.front.apis.scripted_model import CITY
from tests.models import GRANITE_350M
from tests.processes import serving

pytestmark = pytest.mark.long

QUESTION = {"role": "user", "content": "What is the weather in Boston?"}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city."}
RESULT = "17 degrees"


class Place(BaseModel):
    city: str


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    # The clients keep their defaults, so it is the model that is made greedy.
    args = ["--override-generation-config", '{"temperature": 0, "max_new_tokens": 48}']
    spec = {"model": f"hf://{GRANITE_350M}", "maxModelLen": 1024, "args": args}
    manifest = {
        "apiVersion": "hotseat.dev/v1alpha1",
        "kind": "ModelDeployment",
        "metadata": {"name": "m"},
        "spec": spec,
    }
    (folder / "m.json").write_text(json.dumps(manifest))
    with serving(folder, "hotseat", "up", "-f", folder / "m.json", "--device=cpu:2Gi") as up:
        up.wait_until(lambda: up.http("/v1/models/m")[0] == 200)
        yield up


def test_openais_client_runs_a_tool_loop_and_parses_structured_output(up):
    responses, tools = up.api.responses, [WEATHER | {"type": "function", "parameters": CITY}]
    (call,) = responses.create(model="m", input=[QUESTION], tools=tools).output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Boston"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    with responses.stream(model="m", input=[QUESTION, call, result], tools=tools) as stream:
        answer = stream.get_final_response()
    assert "17" in answer.output_text
    assert answer.usage.input_tokens_details.cached_tokens > 0
    place = responses.parse(model="m", input="Name the capital of France, as JSON.", text_format=Place)
    assert place.output_parsed == Place(city="Paris")


def test_anthropics_client_runs_a_tool_loop(up):
    ask = {"model": "m", "max_tokens": 4096, "tools": [WEATHER | {"input_schema": CITY}]}
    with anthropic.Anthropic(base_url=up.url, api_key="none", max_retries=0) as client:
        with client.messages.stream(messages=[QUESTION], **ask) as stream:
            message = stream.get_final_message()
        (call,) = message.content
        assert (call.name, call.input, message.stop_reason) == ("get_weather", {"city": "Boston"}, "tool_use")
        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        turns = [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
        answer = client.messages.create(messages=[QUESTION, *turns], **ask)
    assert ("17" in answer.content[0].text, answer.stop_reason) == (True, "end_turn")
    assert answer.usage.cache_read_input_tokens > 0


async def test_openai_agents_runs_a_tool_loop_with_its_defaults(up, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{up.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    # It takes seconds to import, which collecting the quick tests need not pay.
    from agents import Agent, Runner, function_tool

    cities = []

    @function_tool
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return RESULT

    agent = Agent(name="forecaster", model="m", tools=[get_weather])
    whole = await Runner.run(agent, QUESTION["content"])
    streamed = Runner.run_streamed(agent, QUESTION["content"])
    async for _ in streamed.stream_events():
        pass
    assert cities == ["Boston", "Boston"]
    assert ("17" in whole.final_output, "17" in streamed.final_output) == (True, True)
