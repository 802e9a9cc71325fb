"""Makes a neutral request of the body of a chat or a completion."""

from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from hotseat_engine.front.apis.openai.conversation import Conversation, Message, Tool, ToolCall
from hotseat_engine.front.apis.openai.other_fields import thinking_variables
from hotseat_engine.front.apis.openai.protocol import (
    ChatRequest,
    CommonFields,
    CompletionRequest,
    GenerationFields,
    ResponseFormat,
)
from hotseat_engine.front.apis.tools import by_name, tool_use_of
from hotseat_engine.front.requests.request import (
    Chat,
    Function,
    GenerationRequest,
    ImageUrl,
    OutputOptions,
    RawPrompts,
    Sampling,
    Stopping,
    StructuredOutput,
    ToolUse,
)
from hotseat_engine.front.requests.validation import Body, invalid, resume_of

# OpenAI's default `max_tokens` for a completion. A chat has none.
_COMPLETION_TOKENS = 16
# The model has a default for each of these, so only a value that the client has set is passed on.
_MODEL_DEFAULTED = frozenset({"temperature", "top_p", "top_k", "min_p", "repetition_penalty"})
ANY_OBJECT = {"type": "object"}
# The keys beside a schema that say nothing about the answer's form.
_SCHEMA_NOTES = {"name", "description", "strict"}
# pydantic parses a schema that comes as text, because it is the one parser at hand that bounds the depth.
_SCHEMA = TypeAdapter(dict[str, Any])


def parse_chat(body: ChatRequest) -> GenerationRequest:
    tool_use = _tool_use(body)
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "it needs logprobs to be true")
    last = body.messages[-1]
    continued_text = last.text if last.role == "assistant" else ""
    output = OutputOptions(
        logprobs=body.top_logprobs if body.logprobs else None,
        echo_text=continued_text if body.echo else None,
    )
    # A model that is shown tools calls them, so it is shown none if no call is wanted.
    return _request(body, chat_of(body, with_tools=tool_use is not None), output, tool_use=tool_use)


def parse_completion(body: CompletionRequest) -> GenerationRequest:
    prompt: Any = body.prompt
    several = prompt and isinstance(prompt, list) and not isinstance(prompt[0], int)
    prompts = RawPrompts("prompt", prompt if several else [prompt], body.add_special_tokens)
    output = OutputOptions(logprobs=body.logprobs, echo_prompt=body.echo)
    return _request(body, prompts, output, default_max_tokens=_COMPLETION_TOKENS)


def chat_of(body: Conversation, *, with_tools: bool = True) -> Chat:
    continues, opens = body.continue_final_message, body.add_generation_prompt
    if continues and opens:
        raise invalid("continue_final_message", "it cannot go with add_generation_prompt")
    kwargs: dict[str, Any] = {
        "add_generation_prompt": not continues if opens is None else opens,
        "continue_final_message": continues,
    }
    kwargs |= template_variables(body, body.reasoning_effort)
    images: list[ImageUrl] = []
    return Chat(
        param="messages",
        messages=[_message(each, f"messages.{index}", images) for index, each in enumerate(body.messages)],
        tools=list(map(_function, body.tools)) if with_tools else [],
        documents=body.documents,
        template_kwargs=kwargs | body.chat_template_kwargs,
        add_special_tokens=body.add_special_tokens,
        images=images,
    )


def template_variables(body: Body, effort: str | None) -> dict[str, Any]:
    """The variables that tell a chat template whether to reason, and how much."""
    stated = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
    return thinking_variables(body.extra) | stated


def _request(
    body: CommonFields,
    prompt: Chat | RawPrompts,
    output: OutputOptions,
    *,
    tool_use: ToolUse | None = None,
    default_max_tokens: int | None = None,
) -> GenerationRequest:
    """Adds the fields that a chat and a completion share."""
    stopping = Stopping(
        max_tokens=body.max_completion_tokens or body.max_tokens,
        max_tokens_param="max_completion_tokens" if body.max_completion_tokens else "max_tokens",
        default_max_tokens=default_max_tokens,
    )
    format = None
    if body.response_format and body.response_format.type != "text":
        format = StructuredOutput("response_format", "json_schema", _schema_of(body.response_format))
    return generation_request(body, prompt, stopping, output, tool_use=tool_use, format=format, n=body.n)


def generation_request(
    body: GenerationFields,
    prompt: Chat | RawPrompts,
    stopping: Stopping,
    output: OutputOptions,
    *,
    tool_use: ToolUse | None,
    format: StructuredOutput | None,
    n: int = 1,
) -> GenerationRequest:
    """Adds the fields that every API takes to what an API has read in its own."""
    sampling = Sampling(
        **{name: getattr(body, name) for name in _MODEL_DEFAULTED & body.model_fields_set},
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
        seed=body.seed,
    )
    stops = [*stopping.strings, *([body.stop] if isinstance(body.stop, str) else body.stop)]
    stopping = replace(
        stopping,
        min_tokens=body.min_tokens,
        strings=[stop for stop in stops if stop],
        token_ids=body.stop_token_ids,
        ignore_eos=body.ignore_eos,
    )
    return GenerationRequest(
        model=body.model,
        prompt=prompt,
        n=n,
        sampling=sampling,
        stopping=stopping,
        output=replace(
            output, include_stop=body.include_stop_str_in_output, skip_special_tokens=body.skip_special_tokens
        ),
        tool_use=tool_use,
        structured_output=_structured_output(body, format),
        cache_salt=body.cache_salt,
        stream=body.stream,
        resume=resume_of(body),
    )


def _message(message: Message, param: str, images: list[ImageUrl]) -> dict[str, Any]:
    role = "system" if message.role == "developer" else message.role
    fields = message.extra | {"role": role, "content": message.marked_text(param, images)}
    # Templates look for earlier reasoning under either name.
    if reasoning := fields.get("reasoning") or fields.get("reasoning_content"):
        fields |= {"reasoning": reasoning, "reasoning_content": reasoning}
    if message.tool_calls:
        fields["tool_calls"] = list(map(_earlier_call, message.tool_calls))
    return fields


def _earlier_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.function.name, "arguments": call.function.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _function(tool: Tool) -> Function:
    function = tool.function
    return Function(function.name, function.description, function.parameters, function.strict)


def _tool_use(body: ChatRequest) -> ToolUse | None:
    choice, functions = body.tool_choice, by_name(map(_function, body.tools))
    single = not body.parallel_tool_calls
    if isinstance(choice, str):
        return tool_use_of(functions, choice, single=single)
    if choice.type == "function" and choice.function:
        return tool_use_of(functions, "required", [choice.function.name], single=True)
    if choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
        return tool_use_of(
            functions, allowed.mode, [tool.function.name for tool in allowed.tools], single=single
        )
    raise invalid("tool_choice", f"one of type {choice.type} needs the field {choice.type}")


def _structured_output(body: GenerationFields, format: StructuredOutput | None) -> StructuredOutput | None:
    """A request may state one in vLLM's earlier fields, in vLLM's present field, or in its API's own."""
    forms = [
        StructuredOutput("guided_json", "json_schema", body.guided_json),
        StructuredOutput("guided_regex", "regex", body.guided_regex),
        StructuredOutput("guided_choice", "choice", body.guided_choice),
        StructuredOutput("guided_grammar", "grammar", body.guided_grammar),
    ]
    if outputs := body.structured_outputs:
        param = "structured_outputs"
        if unsupported := next((name for name, value in outputs.extra.items() if value), None):
            raise invalid(f"{param}.{unsupported}", "this is not supported; leave it out", "unsupported")
        forms += [
            StructuredOutput(param, "json_schema", outputs.json_schema),
            StructuredOutput(param, "json_schema", ANY_OBJECT if outputs.json_object else None),
            StructuredOutput(param, "regex", outputs.regex),
            StructuredOutput(param, "choice", outputs.choice),
            StructuredOutput(param, "grammar", outputs.grammar),
        ]
    if format:
        forms.append(format)
    stated = [form for form in forms if form.value is not None]
    if len(stated) > 1:
        message = f"a request can have one kind of structured output, and {stated[0].param} has one"
        raise invalid(stated[1].param, message)
    return _with_parsed_schema(stated[0]) if stated else None


def _schema_of(format: ResponseFormat) -> dict[str, Any]:
    named = format.json_schema
    if format.type == "json_schema" and named is None:
        raise invalid("response_format", "one of type json_schema needs the field json_schema")
    if format.type != "json_schema" and named and "definition" in named.model_fields_set:
        raise invalid("response_format", "it has a schema, so its type must be json_schema")
    if stray := format.extra.keys() | (named.extra.keys() - _SCHEMA_NOTES if named else set()):
        raise invalid("response_format", f"it has {min(stray)}; a schema goes in json_schema.schema")
    return named.definition if named and format.type == "json_schema" else ANY_OBJECT


def _with_parsed_schema(form: StructuredOutput) -> StructuredOutput:
    if form.kind != "json_schema" or not isinstance(form.value, str):
        return form
    try:
        return replace(form, value=_SCHEMA.validate_json(form.value))
    except ValidationError as error:
        raise invalid(form.param, f"the schema is not a JSON object: {error.errors()[0]['msg']}") from None
