"""/v1/messages, through a real gateway and front, with Anthropic's client and its types."""

import json
import re

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent, message_create_params
from pydantic import TypeAdapter

from hotseat_engine.front.apis.anthropic.protocol import MessagesRequest
from hotseat_engine.front.apis.openai.other_fields import HARMLESS
from tests.engine.front.apis.scripted_model import CITY, call, events_of, served

PATH = "/v1/messages"
WEATHER = {"name": "weather", "input_schema": CITY}
HI = {"role": "user", "content": "hi"}
ASK = {"model": "m", "max_tokens": 32000, "messages": [HI]}
EVENT = TypeAdapter(RawMessageStreamEvent)


async def answer(model, /, **fields):
    """Returns the whole message, after checking that the client builds the same one from a stream."""
    status, text = await model.post(f"{PATH}?beta=true", ASK | fields)
    assert status == 200, text
    whole = Message.model_validate_json(text, strict=True)
    async with model.anthropic.messages.stream(**ASK, extra_body=fields) as stream:
        streamed = await stream.get_final_message()
    ids = {"id": True, "content": {"__all__": {"id", "parsed_output"}}}
    assert streamed.model_dump(exclude=ids) == whole.model_dump(exclude=ids)
    return whole


def text(value, **more):
    return {"type": "text", "text": value, **more}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def sent_back(message):
    return {"role": "assistant", "content": [block.to_dict() for block in message.content]}


def test_every_parameter_of_anthropics_client_has_been_judged():
    names = message_create_params.MessageCreateParamsStreaming.__annotations__.keys()
    ours = MessagesRequest
    assert {"messages", "stream"} < names
    assert not names - ours.model_fields.keys() - ours.refused.keys() - ours.ignored - HARMLESS


async def test_thinking_and_two_calls_can_be_sent_back_with_their_results(model):
    model.replies = ["<think>Hm.</think>I look." + call("weather", {"city": "Ås"}) + call("weather", {})]
    model.cached = 16
    message = await answer(model, tools=[WEATHER], thinking={"type": "enabled", "budget_tokens": 1024})
    thought, said, first, second = message.content
    assert (thought.thinking, said.text, first.input, second.input) == ("Hm.", "I look.", {"city": "Ås"}, {})
    assert (message.stop_reason, bool(thought.signature), first.id != second.id) == ("tool_use", True, True)
    usage = message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (len(model.asked[-1].tokens) - 16, 16)
    results = user(
        {"type": "tool_result", "tool_use_id": second.id, "content": "No city.", "is_error": True},
        {"type": "tool_result", "tool_use_id": first.id, "content": [text("Rain.")]},
        text("Go on."),
    )
    await answer(model, tools=[WEATHER], messages=[HI, sent_back(message), results])
    turns = model.prompt.split("<end>\n")
    assert turns[1].startswith("<assistant><think>Hm.</think>I look.<tool_call>")
    assert turns[2:] == ["<tool>Rain.", "<tool>The tool failed:\nNo city.", "<user>Go on.", "<assistant>"]


async def test_a_stream_has_the_clients_types_in_their_order(model):
    model.replies = ["<think>Hm.</think>A" + call("weather", {"city": "Oslo"})]
    tools = [WEATHER | {"eager_input_streaming": True}]
    events = events_of((await model.post(PATH, ASK | {"tools": tools, "stream": True}))[1])
    order = " ".join(EVENT.validate_python(each, strict=True).type for each in events)
    block = "content_block_start (content_block_delta )+content_block_stop "
    assert re.fullmatch(f"message_start ({block}){{3}}message_delta message_stop", order)
    pieces = [each["delta"]["partial_json"] for each in events if "partial_json" in each.get("delta", ())]
    assert pieces == list('{"city": "Oslo"}')


async def test_thinking_that_is_omitted_comes_back_by_its_signature(model):
    model.replies = ["<think>Mine.</think>A"]
    message = await answer(model, thinking={"type": "adaptive", "display": "omitted"})
    assert message.content[0].thinking == ""
    reply = sent_back(message)
    reply["content"] += [
        {"type": "redacted_thinking", "data": "x"},
        {"type": "thinking", "signature": "EqQB"},
    ]
    await answer(model, messages=[HI, reply, HI])
    assert "<assistant><think>Mine.</think>A<end>" in model.prompt


async def test_arguments_that_are_not_json_give_no_input_and_a_cut_one_gives_no_part_of_a_value(model):
    model.replies = [call("weather", '{"city": "Oslo", days: 2}')]
    assert (await answer(model, tools=[WEATHER])).content[0].input == {}
    model.replies = [call("weather", '{"city": "Oslo}')]
    assert (await answer(model, tools=[WEATHER])).content[0].input == {}
    model.replies = [call("weather", {"days": 2, "city": "Kristiansand"})]
    message = await answer(model, tools=[WEATHER], max_tokens=69)
    assert (message.content[0].input, message.stop_reason) == ({"days": 2}, "max_tokens")


async def test_each_way_to_stop_has_its_reason(model):
    assert (await answer(model)).stop_reason == "end_turn"
    stopped = await answer(model, stop_sequences=["lo"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "Hel",
        "stop_sequence",
        "lo",
    )
    room = model.asked[-1].limit - len(model.asked[-1].tokens)
    full = await answer(model, messages=[{"role": "user", "content": "a" * room}])
    assert (full.content[0].text, full.stop_reason) == ("He", "model_context_window_exceeded")


async def test_a_request_for_no_tokens_only_warms_the_cache(model):
    message = await model.anthropic.messages.create(**ASK | {"max_tokens": 0})
    assert (message.content, message.stop_reason, message.usage.output_tokens) == ([], "max_tokens", 0)
    assert model.asked[-1].limit == message.usage.input_tokens + 1
    assert (await model.post(PATH, ASK | {"max_tokens": 0, "stream": True}))[0] == 400


async def test_the_model_goes_on_with_the_assistants_last_message(model):
    await answer(model, messages=[HI, {"role": "assistant", "content": "The answer is"}])
    assert model.prompt.endswith("<assistant>The answer is")


async def test_each_of_claude_codes_prompts_begins_with_the_one_before(model, caplog):
    cached = {"cache_control": {"type": "ephemeral"}}
    reminder = {"role": "system", "content": [text("9 tokens left", **cached)]}
    messages, prompts = [HI, reminder], []
    for nonce in ("a", "b"):
        message = await answer(
            model,
            system=[text(f"x-anthropic-billing-header: cch={nonce};"), text("You code.", **cached)],
            messages=messages,
            tools=[WEATHER, {"type": "web_search_20250305", "name": "web_search"}],
            metadata={"user_id": "u"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            output_config={"effort": "high"},
        )
        prompts.append(model.prompt)
        messages = [*messages, sent_back(message), HI, reminder]
    assert "<system>You code.<end>" in prompts[0]
    assert prompts[1].startswith(prompts[0])
    assert "unknown here" not in caplog.text


async def test_the_conversation_loads_and_removes_tools(model):
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    async def shown(*messages, hosted=()):
        tools = [WEATHER | {"name": "search"}, WEATHER | {"defer_loading": True}, *hosted]
        await answer(model, tools=tools, messages=[HI, *messages])
        return [
            tool["function"]["name"] for tool in json.loads(re.search(r"\[.*\](?=</tools>)", model.prompt)[0])
        ]

    reference = {"type": "tool_reference", "tool_name": "weather"}
    assert await shown() == ["search"]
    assert await shown(user({"type": "tool_result", "tool_use_id": "a", "content": [reference]})) == [
        "search",
        "weather",
    ]
    assert await shown(hosted=[{"type": "tool_search_tool_regex_20251119"}]) == ["search", "weather"]
    added = change("tool_addition", type="tool_definition", definition=WEATHER | {"name": "new"})
    assert await shown(added, change("tool_removal", type="tool_reference", name="search")) == ["new"]


async def test_documents_and_search_results_are_shown_as_text(model):
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}
    found = {"type": "search_result", "title": "S", "source": "a.md", "content": [text("F")]}
    passed = {"role": "system", "content": "Gone.", "clear_at": "next_user_message"}
    await answer(model, messages=[passed, user(document, found)])
    assert model.prompt == "<user>T\nD\nS (a.md)\nF<end>\n<assistant>"


async def test_a_format_and_a_chosen_tool_are_held_by_grammars(model):
    await answer(model, output_config={"format": {"type": "json_schema", "schema": CITY}})
    assert "city" in model.asked[-1].logits_params.grammar
    model.replies = [call("weather", {}) * 2]
    message = await answer(model, tools=[WEATHER], tool_choice={"type": "tool", "name": "weather"})
    assert len(message.content) == 1
    assert "weather" in model.asked[-1].logits_params.grammar


async def test_counting_gives_the_prompts_tokens_and_wakes_no_model(model):
    ask = {"model": "m", "messages": [HI], "system": "S", "tools": [WEATHER]}
    counted = await model.anthropic.messages.count_tokens(**ask)
    long = await model.anthropic.beta.messages.count_tokens(model="m", messages=[user(text("a" * 9000))])
    assert not model.asked
    assert counted.input_tokens == (await answer(model, **ask)).usage.input_tokens
    assert long.input_tokens > 9000


async def test_an_overlong_prompt_gets_the_words_at_which_claude_code_compacts(model):
    longest = model.both.replica.prepared.setup.footprint.max_model_len
    for length, words in (longest, rf"\d+ tokens > {longest} maximum$"), (10**5, ""):
        with pytest.raises(anthropic.BadRequestError) as refused:
            await model.anthropic.messages.create(**ASK | {"messages": [user(text("a" * length))]})
        assert re.match(f"prompt is too long: {words}", refused.value.body["error"]["message"])


async def test_every_error_has_anthropics_shape_at_the_engine_and_the_gateway(prepared, tmp_path):
    def block(**fields):
        return {"messages": [user(fields)]}

    key, invalid = {"x-api-key": "k"}, "invalid_request_error"
    cases = [
        (PATH, {}, {}, 401, "authentication_error", "key"),
        (PATH, {}, {"x-api-key": "wrong"}, 401, "authentication_error", "key"),
        (PATH, {"model": "claude"}, key, 404, "not_found_error", "claude does not exist"),
        (f"{PATH}/batches", {}, key, 404, "not_found_error", "batches"),
        (PATH, {}, key | {"Content-Encoding": "br"}, 415, invalid, "br"),
        (f"{PATH}/count_tokens", {"messages": []}, key, 400, invalid, "messages: "),
        *(
            (PATH, fields, key, 400, invalid, cause)
            for fields, cause in [
                ({"max_tokens": None}, "max_tokens: Field required"),
                ({"tools": [{"name": "f"}]}, "tools.0.input_schema: Field required"),
                ({"tools": [{"type": "web_search_20250305"}]}, "tools.0: a tool of type web_search"),
                ({"tools": [WEATHER, {"type": "bash_20250124"}]}, "tools.1: a tool of type bash"),
                ({"tool_choice": {"type": "any"}}, "there are no tools"),
                ({"mcp_servers": [{"name": "a"}]}, "mcp_servers: "),
                (block(type="document", source={"type": "base64"}), "messages.0.content.0.source: PDFs"),
                (block(type="image", source={"type": "file"}), "must be base64 or url"),
                (block(type="tool_use", id="a", name="f"), "a message of the assistant"),
                (block(type="image_url"), "a block of type image_url"),
            ]
        ),
    ]
    async with served(prepared, tmp_path, "--api-key=k") as model:
        for port in (model.both.engine, model.both.gateway):
            assert (await model.post(PATH, ASK, port, key | {"Authorization": "Bearer other"}))[0] == 200
            for path, fields, headers, status, kind, cause in cases:
                got, body = await model.post(path, ASK | fields, port, headers)
                body = json.loads(body)
                assert (got, body["type"], body["error"]["type"]) == (status, "error", kind), (fields, body)
                assert cause in body["error"]["message"]


async def test_the_client_lists_the_models_at_the_engine_and_the_gateway(model):
    for port in (model.both.engine, model.both.gateway):
        models = model.anthropic.with_options(base_url=f"http://127.0.0.1:{port}").models
        listed = [each async for each in models.list()]
        assert "m" in [each.display_name for each in listed]
        assert await models.retrieve("m") in listed
