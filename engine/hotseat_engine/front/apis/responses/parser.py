"""Makes a neutral request of the body of a request to /v1/responses."""

from hotseat_engine.front.apis.blocks import unpacked
from hotseat_engine.front.apis.openai.parser import ANY_OBJECT, generation_request, template_variables
from hotseat_engine.front.apis.responses.protocol import (
    AgentMessageItem,
    AnyItem,
    AnyPart,
    CallItem,
    CallOutputItem,
    ChosenTool,
    InputImage,
    InputRefusal,
    InputText,
    MessageItem,
    ReasoningItem,
    ResponsesRequest,
    TextFormat,
    ToolSearchCallItem,
    ToolsItem,
)
from hotseat_engine.front.apis.responses.toolbox import INPUT, TOOL_SEARCH, function_name, toolbox_of
from hotseat_engine.front.apis.tools import tool_use_of
from hotseat_engine.front.apis.transcript import Part, Transcript
from hotseat_engine.front.requests.request import (
    Function,
    GenerationRequest,
    ImageUrl,
    OutputOptions,
    Stopping,
    StructuredOutput,
    ToolUse,
)
from hotseat_engine.front.requests.validation import invalid

_NO_STORE = (
    "an engine stores no responses. Send the whole conversation as input, or call a gateway with a store: "
    "`hotseat up` has one, and a cluster has one with the chart's store.databaseSecret"
)
# What a hosted service did earlier in the conversation. Its messages say what came of that.
_LEFT_OUT = frozenset(
    {"web_search_call", "file_search_call", "image_generation_call", "code_interpreter_call"}
    | {"mcp_call", "mcp_list_tools"}
)


def parse_response(body: ResponsesRequest) -> GenerationRequest:
    if body.previous_response_id not in (None, body.hotseat_stored.previous_response_id):
        raise invalid("previous_response_id", _NO_STORE, "unsupported")
    if body.background:
        raise invalid(
            "background", "this is not supported here; stream the response, or use a batch", "unsupported"
        )
    functions = {name: tool.function for name, tool in toolbox_of(body).items()}
    tool_use = _tool_use(body, functions)
    variables = template_variables(body, body.reasoning.effort) | body.chat_template_kwargs
    chat = _transcript(body).chat("input", functions.values() if tool_use else (), variables)
    if not chat.messages:
        raise invalid("input", "it is required, and must have a message")
    with_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    return generation_request(
        body,
        chat,
        Stopping(default_max_tokens=body.max_output_tokens or body.max_tokens),
        OutputOptions(logprobs=body.top_logprobs if with_logprobs else None),
        tool_use=tool_use,
        format=_structured_output(body.text.format),
    )


def _transcript(body: ResponsesRequest) -> Transcript:
    transcript = Transcript()
    transcript.say("system", [body.instructions or ""])
    if isinstance(body.input, str):
        transcript.say("user", [body.input])
    else:
        for index, item in enumerate(body.input):
            _add(transcript, item, f"input.{index}")
    return transcript


def _add(transcript: Transcript, item: AnyItem, param: str) -> None:
    match item:
        case MessageItem():
            role = "system" if item.role == "developer" else item.role
            transcript.say(role, _parts(item.content, f"{param}.content"))
        case AgentMessageItem():
            transcript.say("user", _parts(item.content, f"{param}.content"))
        case ReasoningItem():
            content, summary = (
                "\n".join(part.text for part in each) for each in (item.content, item.summary)
            )
            transcript.think(content or unpacked(item.encrypted_content) or summary)
        case CallItem():
            arguments = item.arguments if item.type == "function_call" else {INPUT: item.input}
            transcript.call(item.call_id, function_name(item.namespace, item.name), arguments)
        case CallOutputItem():
            transcript.result(item.call_id, _parts(item.output, f"{param}.output"))
        # A search that a hosted service ran has no call id, and only its tools count.
        case ToolSearchCallItem() if item.call_id:
            transcript.call(item.call_id, TOOL_SEARCH, item.arguments)
        case ToolsItem() if item.call_id:
            found = (
                "The tools that were found are now among your tools." if item.tools else "No tool was found."
            )
            transcript.result(item.call_id, [found])
        case ToolSearchCallItem() | ToolsItem():
            pass
        case _ if item.type == "item_reference":
            raise invalid(param, f"it refers to a stored item, and {_NO_STORE}", "unsupported")
        case _ if item.type not in _LEFT_OUT:
            raise invalid(param, f"an item of type {item.type:.60} is not supported here", "unsupported")


def _parts(content: str | list[AnyPart], param: str) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [_part(part, f"{param}.{index}") for index, part in enumerate(content)]


def _part(part: AnyPart, param: str) -> Part:
    match part:
        case InputText():
            return part.text
        case InputRefusal():
            return part.refusal
        case InputImage(image_url=str(url)):
            return ImageUrl(f"{param}.image_url", url)
        case InputImage():
            raise invalid(param, "an image needs an image_url; a file_id is not supported", "unsupported")
        case _:
            message = f"a part of type {part.type:.60} is not supported here; send input_text and input_image"
            raise invalid(param, message, "unsupported")


def _tool_use(body: ResponsesRequest, functions: dict[str, Function]) -> ToolUse | None:
    choice, single = body.tool_choice, not body.parallel_tool_calls
    if isinstance(choice, str):
        return tool_use_of(functions, choice, single=single)
    if choice.type == "allowed_tools":
        return tool_use_of(functions, choice.mode, list(map(_chosen, choice.tools)), single=single)
    return tool_use_of(functions, "required", [_chosen(choice)], single=True)


def _chosen(tool: ChosenTool) -> str:
    if tool.type == TOOL_SEARCH:
        return TOOL_SEARCH
    if tool.type not in ("function", "custom"):
        raise invalid("tool_choice", f"a tool of type {tool.type:.60} is not supported here", "unsupported")
    if not tool.name:
        raise invalid("tool_choice", f"one of type {tool.type} needs the field name")
    return function_name(tool.namespace, tool.name)


def _structured_output(format: TextFormat) -> StructuredOutput | None:
    if (format.type == "json_schema") != (format.definition is not None):
        raise invalid("text.format", "the type json_schema and the field schema go together")
    if format.type == "text":
        return None
    return StructuredOutput(
        "text", "json_schema", ANY_OBJECT if format.definition is None else format.definition
    )
