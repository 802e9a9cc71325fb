"""/v1/responses, through a real gateway and front, judged by the types of OpenAI's client."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent, response_create_params
from pydantic import BaseModel, TypeAdapter

from hotseat_engine.front.apis.openai.other_fields import HARMLESS, UNSUPPORTED
from hotseat_engine.front.apis.responses.protocol import ResponsesRequest
from tests.engine.front.apis.scripted_model import CITY, call, events_of

PATH = "/v1/responses"
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "G"},
}
CLOCK = {"type": "namespace", "name": "clock", "description": "Time.", "tools": [WEATHER | {"name": "now"}]}
SEARCH = {"type": "tool_search", "execution": "client"}
HI = {"role": "user", "content": "hi"}
EVENT = TypeAdapter(ResponseStreamEvent)


async def answer(model, **body):
    """Returns the whole response, after checking that a stream has the client's types and adds up to it."""
    status, text = await model.post(PATH, body)
    assert status == 200, text
    Response.model_validate_json(text, strict=True)
    events = events_of((await model.post(PATH, body | {"stream": True}))[1])
    assert [EVENT.validate_python(each, strict=True).sequence_number for each in events] == [
        *range(len(events))
    ]
    whole, streamed = json.loads(text), events[-1]["response"]
    assert events[-1]["type"] == f"response.{whole['status']}"
    assert [each["item"] for each in events if each["type"] == "response.output_item.done"] == streamed[
        "output"
    ]
    for item in streamed["output"]:
        deltas = [each["delta"] for each in events if "delta" in each and each["item_id"] == item["id"]]
        if item["type"] != "tool_search_call":
            assert "".join(deltas) == (
                item["content"][0]["text"] if "content" in item else item.get("input", item.get("arguments"))
            )
    assert without_ids(streamed["output"]) == without_ids(whole["output"])
    assert streamed["usage"] == whole["usage"]
    return whole


def without_ids(items):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in items]


def result(item, output):
    return {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": output}


def test_every_parameter_of_openais_client_has_been_judged():
    names = response_create_params.ResponseCreateParamsStreaming.__annotations__.keys()
    ours = ResponsesRequest
    assert {"input", "stream"} < names
    assert (
        not names
        - ours.model_fields.keys()
        - ours.refused.keys()
        - ours.ignored
        - UNSUPPORTED.keys()
        - HARMLESS
    )


async def test_a_text_has_its_settings_and_its_usage(model):
    model.replies, model.cached = ["<think>Hm.</think>Héllo 🌍"], 16
    response = await answer(model, input="hi", instructions="Be brief.", temperature=0, metadata={"a": "b"})
    assert model.prompt == "<system>Be brief.<end>\n<user>hi<end>\n<assistant>"
    assert [item["content"][0]["text"] for item in response["output"]] == ["Hm.", "Héllo 🌍"]
    assert (response["temperature"], response["metadata"], response["store"]) == (0, {"a": "b"}, False)
    usage = response["usage"]
    assert usage["input_tokens"] == len(model.asked[-1].tokens)
    assert usage["input_tokens_details"]["cached_tokens"] == 16
    assert usage["output_tokens_details"]["reasoning_tokens"] == len("<think>Hm.")
    assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"]


async def test_every_kind_of_output_item_can_be_sent_back(model):
    patch = '*** a "b"\n\\é🌍'
    calls = (
        call("weather", {"city": "Oslo"})
        + call("patch", json.dumps({"input": patch}))
        + call("clock__now", {})
    )
    model.replies, tools = [f"<think>Hm.</think>I look.{calls}"], [WEATHER, PATCH, CLOCK]
    output = (await answer(model, input=[HI], tools=tools))["output"]
    assert "lark grammar:\\nG" in model.prompt
    assert without_ids(output[2:]) == [
        {"type": "function_call", "status": "completed", "name": "weather", "arguments": '{"city": "Oslo"}'},
        {"type": "custom_tool_call", "status": "completed", "name": "patch", "input": patch},
        {
            "type": "function_call",
            "status": "completed",
            "name": "now",
            "namespace": "clock",
            "arguments": "{}",
        },
    ]
    reminder = {"role": "developer", "content": [{"type": "input_text", "text": "Approved."}]}
    results = [result(output[4], "Noon."), reminder, result(output[2], "Rain."), result(output[3], "Done.")]
    model.replies = ["Ok."]
    await answer(model, input=[HI, *output, *results], tools=tools)
    turns = model.prompt.split("<end>\n")
    assert turns[1].startswith('<assistant><think>Hm.</think>I look.<tool_call>{"name": "weather"')
    assert json.dumps({"input": patch}, ensure_ascii=False) in turns[1]
    assert '"clock__now"' in turns[1]
    assert turns[2:] == ["<tool>Rain.", "<tool>Done.", "<tool>Noon.", "<user>Approved.", "<assistant>"]


async def test_a_custom_tool_gets_its_input_whatever_the_model_has_called_it(model):
    model.replies = [call("patch", {"text": "a"}) + call("patch", {"old": "a", "new": "b"})]
    output = (await answer(model, input="hi", tools=[PATCH]))["output"]
    assert [item["input"] for item in output] == ["a", '{"old": "a", "new": "b"}']


async def test_the_clients_accumulator_follows_a_stream_and_parses_its_structured_output(model):
    class Place(BaseModel):
        city: str

    model.replies = ['<think>Hm.</think>{"city": "Oslo"}']
    async with model.openai.responses.stream(model="m", input="hi", text_format=Place) as stream:
        assert (await stream.get_final_response()).output_parsed == Place(city="Oslo")
    assert "city" in model.asked[-1].logits_params.grammar


async def test_reasoning_comes_back_by_its_encrypted_content_and_another_services_is_left_out(model):
    model.replies = ["<think>Mine.</think>A"]
    thought, said = (await answer(model, input=[HI], include=["reasoning.encrypted_content"]))["output"]
    opaque = {"type": "reasoning", "summary": [], "encrypted_content": thought["encrypted_content"]}
    foreign = [opaque | {"encrypted_content": "gAAAA"}, {"type": "web_search_call", "id": "ws"}]
    await answer(model, input=[HI, opaque, *foreign, said, HI])
    assert "<assistant><think>Mine.</think>A<end>" in model.prompt


async def test_a_limit_cuts_the_last_item_off_and_may_be_beyond_the_context(model):
    model.replies = [call("weather", {"city": "Oslo"})]
    response = await answer(model, input="hi", tools=[WEATHER], max_output_tokens=55)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in response["output"]] == ["incomplete"]
    assert (await answer(model, input="hi", max_output_tokens=10**6))["status"] == "completed"


async def test_a_reply_with_no_text_still_has_a_message(model):
    model.replies = ["<think>Hm.</think>"]
    assert [item["type"] for item in (await answer(model, input="hi"))["output"]] == ["reasoning", "message"]


async def test_log_probabilities_go_with_the_text(model):
    (message,) = (await answer(model, input="hi", include=["message.output_text.logprobs"]))["output"]
    assert [each["token"] for each in message["content"][0]["logprobs"]] == list("Hello.")


async def test_a_deferred_tool_is_shown_once_the_clients_search_has_found_it(model):
    deferred = WEATHER | {"defer_loading": True}
    model.replies = [call("tool_search", {"query": "sky"})]
    (search,) = (await answer(model, input=[HI], tools=[SEARCH, deferred]))["output"]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "sky"})
    assert "weather" not in model.prompt
    found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [deferred]}
    model.replies = [call("weather", {})]
    assert (await answer(model, input=[HI, search, found], tools=[SEARCH]))["output"][0]["name"] == "weather"
    await answer(model, input=[HI], tools=[{"type": "tool_search"}, deferred])
    assert "weather" in model.prompt


async def test_what_codex_sends_is_served_without_its_web_search(model, caplog):
    tools = {"type": "additional_tools", "role": "developer", "tools": [CLOCK | {"name": "functions"}]}
    developer = {
        "type": "message",
        "id": "msg_1",
        "role": "developer",
        "content": [{"type": "input_text", "text": "D"}],
    }
    model.replies = [call("now", {})]
    response = await answer(
        model,
        input=[tools, developer, developer, HI],
        tools=[WEATHER, {"type": "web_search", "external_web_access": False}],
        reasoning={"effort": "low", "summary": "auto", "context": "all_turns"},
        text={"verbosity": "low"},
        store=False,
        prompt_cache_key="session",
        client_metadata={"a": "b"},
    )
    assert [tool["name"] for tool in response["tools"]] == ["weather"]
    assert response["output"][0]["namespace"] == "functions"
    assert "<system>D\n\nD<end>" in model.prompt
    assert "unknown here" not in caplog.text


async def test_a_chosen_tool_is_held_by_a_grammar(model):
    model.replies = [call("patch", {"input": "x"})]
    await answer(model, input="hi", tools=[WEATHER, PATCH], tool_choice={"type": "custom", "name": "patch"})
    grammar = model.asked[-1].logits_params.grammar
    assert ("patch" in grammar, "weather" in grammar) == (True, False)
    await answer(model, input="hi", tools=[WEATHER], tool_choice="none")
    assert "weather" not in model.prompt


async def test_a_response_says_what_a_gateway_has_stored(model):
    stored = {"previous_response_id": "resp_1", "store": True}
    status, text = await model.post(PATH, {"input": "hi", "hotseat_stored": stored}, model.both.engine)
    assert status == 200
    assert json.loads(text).items() > stored.items()


async def test_what_cannot_be_served_is_refused_by_its_place(model):
    def part(**fields):
        return {"input": [{"role": "user", "content": [fields]}]}

    cases = [
        ({"input": []}, "input: it is required"),
        ({"input": [7]}, "input.0: it must be an object"),
        ({"input": [HI, {"role": "tool", "content": "a"}]}, "input.1.role: "),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input.0.call_id: Field required"),
        ({"input": [{"type": "compaction"}]}, "input.0: an item of type compaction"),
        ({"input": [{"type": ["message"]}]}, "input.0.type: "),
        ({"input": [{"id": "msg_1"}]}, "store.databaseSecret"),
        ({"previous_response_id": "resp_1"}, "store.databaseSecret"),
        (part(type="input_file", file_id="f"), "input.0.content.0: a part of type input_file"),
        (part(type="input_image", file_id="f"), "needs an image_url"),
        (part(type="input_text"), "input.0.content.0.text: Field required"),
        ({"tools": [{"type": "web_search"}]}, "tools.0: a tool of type web_search"),
        ({"tools": [WEATHER, {"type": "file_search"}]}, "tools.1: a tool of type file_search"),
        (
            {"tools": [WEATHER, {"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "tool_choice: ",
        ),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools.0.name: Field required"),
        ({"tools": [CLOCK | {"tools": [{"type": "web_search"}] * 4097}]}, "more than 4096"),
        ({"tools": [WEATHER, WEATHER]}, "the same name"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "f"}}, "f is not among the tools"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format: "),
        ({"background": True}, "background: "),
        ({"conversation": "c"}, "use previous_response_id"),
        ({"messages": [HI]}, "use input"),
        ({"response_format": {"type": "json_object"}}, "use text.format"),
        ({"n": 2}, "n: "),
    ]
    for fields, cause in cases:
        status, text = await model.post(PATH, {"input": "hi"} | fields, model.both.engine)
        assert (status, cause in json.loads(text)["error"]["message"]) == (400, True), (fields, text)
    with pytest.raises(openai.BadRequestError) as refused:
        await model.openai.responses.create(model="m", input="long " * 2000, stream=True)
    assert refused.value.code == "context_length_exceeded"
