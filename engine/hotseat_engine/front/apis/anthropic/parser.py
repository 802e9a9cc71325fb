"""Makes a neutral request of the body of a request to /v1/messages."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hotseat_engine.front.apis.anthropic.protocol import (
    AnyBlock,
    AnyTool,
    CountTokensRequest,
    DocumentBlock,
    ImageBlock,
    InputMessage,
    InputSchemaTool,
    SearchResultBlock,
    TextBlock,
    ThinkingBlock,
    ToolChangeBlock,
    ToolReferenceBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from hotseat_engine.front.apis.blocks import unpacked
from hotseat_engine.front.apis.openai.parser import generation_request, template_variables
from hotseat_engine.front.apis.tools import Mode, by_name, check_hosted_tools, tool_use_of
from hotseat_engine.front.apis.transcript import Part, Transcript
from hotseat_engine.front.requests.request import (
    Chat,
    Function,
    GenerationRequest,
    ImageUrl,
    OutputOptions,
    Stopping,
    StructuredOutput,
    ToolUse,
)
from hotseat_engine.front.requests.validation import invalid

# Claude Code begins its system prompt with this line. It differs between requests, so no prefix would match.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
# What a hosted service did earlier in the conversation. Its text says what came of that.
_LEFT_OUT = re.compile(r"redacted_thinking|server_tool_use|mcp_tool_use|\w{1,60}_tool_result")
_MODES: dict[str, Mode] = {"auto": "auto", "any": "required", "none": "none"}


def parse_message(body: CountTokensRequest) -> GenerationRequest:
    if body.mcp_servers:
        message = "this is not supported here; connect to them in your program, and send their tools"
        raise invalid("mcp_servers", message, "unsupported")
    if body.max_tokens == 0 and body.stream:
        raise invalid("max_tokens", "it must be at least 1 in a stream")
    functions = _functions(body)
    tool_use = _tool_use(body, functions)
    format = body.output_config.format or body.output_format
    param = "output_config" if body.output_config.format else "output_format"
    return generation_request(
        body,
        _chat(body, list(functions.values()) if tool_use else []),
        # Agents ask for as many tokens as Claude could give, whatever the model's context.
        # A request for none still takes one step, whose token the encoder drops.
        Stopping(default_max_tokens=body.max_tokens or 1, strings=body.stop_sequences),
        OutputOptions(),
        tool_use=tool_use,
        format=StructuredOutput(param, "json_schema", format.definition) if format else None,
    )


def _chat(body: CountTokensRequest, tools: list[Function]) -> Chat:
    transcript = Transcript()
    system = [body.system] if isinstance(body.system, str) else [block.text for block in body.system]
    transcript.say("system", [text for each in system if (text := _BILLING_HEADER.sub("", each))])
    last_user = max((index for index, each in enumerate(body.messages) if each.role == "user"), default=0)
    for index, message in enumerate(body.messages):
        if message.clear_at == "never" or index >= last_user:
            _add(transcript, message, f"messages.{index}.content")
    variables = template_variables(body, body.output_config.effort)
    if body.thinking:
        variables["enable_thinking"] = body.thinking.type != "disabled"
    chat = transcript.chat("messages", tools, variables | body.chat_template_kwargs)
    if not chat.messages:
        raise invalid("messages", "none of them has any content")
    # The model goes on with a last message that is the assistant's.
    last = chat.messages[-1]
    if last["role"] == "assistant" and last["content"].strip() and "tool_calls" not in last:
        continued = {"add_generation_prompt": False, "continue_final_message": True}
        return replace(chat, template_kwargs=chat.template_kwargs | continued)
    return chat


def _add(transcript: Transcript, message: InputMessage, param: str) -> None:
    said: list[Part] = []
    for index, block in enumerate(message.blocks):
        at = f"{param}.{index}"
        if isinstance(block, ThinkingBlock | ToolUseBlock) and message.role != "assistant":
            raise invalid(at, f"a block of type {block.type} belongs in a message of the assistant")
        match block:
            case ThinkingBlock():
                transcript.think(block.thinking or unpacked(block.signature))
            case ToolUseBlock():
                transcript.call(block.id, block.name, block.input)
            case ToolResultBlock():
                parts = _parts(block.content, f"{at}.content")
                transcript.result(
                    block.tool_use_id, ["The tool failed:", *parts] if block.is_error else parts
                )
            case ToolChangeBlock():
                pass
            case _ if not _LEFT_OUT.fullmatch(block.type):
                said += _shown(block, at)
    if any(said) or (said and message.role == "user"):
        transcript.say(message.role, said)


def _parts(content: str | Sequence[AnyBlock], param: str) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [part for index, block in enumerate(content) for part in _shown(block, f"{param}.{index}")]


def _shown(block: AnyBlock, param: str) -> list[Part]:
    match block:
        case TextBlock():
            return [block.text]
        case ImageBlock(source=source) if source.type == "base64":
            return [ImageUrl(f"{param}.source", f"data:{source.media_type};base64,{source.data}")]
        case ImageBlock(source=source) if source.type == "url":
            return [ImageUrl(f"{param}.source", source.url)]
        case ImageBlock():
            raise invalid(f"{param}.source", "an image's source must be base64 or url", "unsupported")
        case DocumentBlock(source=source) if source.type in ("text", "content"):
            content = _parts(source.data or source.content, f"{param}.source.content")
            return [*filter(None, (block.title, block.context)), *content]
        case DocumentBlock():
            message = "PDFs and files are not supported; send a document's text, or its pages as images"
            raise invalid(f"{param}.source", message, "unsupported")
        case SearchResultBlock():
            return [f"{block.title} ({block.source})", *(each.text for each in block.content)]
        case ToolReferenceBlock():
            return [f"{block.tool_name} is now among your tools."]
        case _:
            raise invalid(param, f"a block of type {block.type:.60} is not supported here", "unsupported")


def _functions(body: CountTokensRequest) -> dict[str, Function]:
    """The functions that the model is shown: those that are not deferred, and those that have been loaded."""
    own = [tool for tool in body.tools if isinstance(tool, InputSchemaTool)]
    hosted = {f"tools.{at}": tool.type for at, tool in enumerate(body.tools) if tool.type != "custom"}
    known = by_name(map(_function, own))
    # A hosted search is left out, so nothing would load the tools that wait for it.
    searchable = not any(kind.startswith("tool_search") for kind in hosted.values())
    deferred = {tool.name for tool in own if tool.defer_loading and searchable} - {body.tool_choice.name}
    shown = {name: function for name, function in known.items() if name not in deferred}
    for name, definition, added in _tool_changes(body.messages):
        if isinstance(definition, InputSchemaTool):
            known[name := definition.name] = _function(definition)
        elif definition:
            hosted["messages"] = definition.type
        if added and name in known:
            shown[name] = known[name]
        else:
            shown.pop(name, None)
    check_hosted_tools(hosted, beside_functions=bool(shown))
    return shown


def _tool_changes(messages: list[InputMessage]) -> Iterator[tuple[str, AnyTool | None, bool]]:
    """The name or the definition of each tool that the conversation adds or removes, and which it does."""
    for block in (block for each in messages if isinstance(each.content, list) for block in each.content):
        if isinstance(block, ToolChangeBlock):
            yield block.tool.name, block.tool.definition, block.type == "tool_addition"
        elif isinstance(block, ToolResultBlock) and isinstance(block.content, list):
            references = (each for each in block.content if isinstance(each, ToolReferenceBlock))
            yield from ((each.tool_name, None, True) for each in references)


def _function(tool: InputSchemaTool) -> Function:
    return Function(tool.name, tool.description, tool.input_schema, tool.strict)


def _tool_use(body: CountTokensRequest, functions: dict[str, Function]) -> ToolUse | None:
    choice = body.tool_choice
    if choice.type != "tool":
        return tool_use_of(functions, _MODES[choice.type], single=choice.disable_parallel_tool_use)
    if not choice.name:
        raise invalid("tool_choice", "one of type tool needs the field name")
    return tool_use_of(functions, "required", [choice.name], single=True)
