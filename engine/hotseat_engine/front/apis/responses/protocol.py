"""The body of a request to /v1/responses, with vLLM's additions."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from hotseat_engine.front.apis.openai.conversation import Named, TemplateFields
from hotseat_engine.front.apis.openai.protocol import MAX_LOGPROBS, GenerationFields
from hotseat_engine.front.apis.unions import OtherType, by_type
from hotseat_engine.front.requests.validation import Body, Many

# The most tools in a request, with those in its namespaces and its items.
MAX_TOOLS = 2**12

_Namespace = Annotated[str, Field(max_length=256)]


class FunctionTool(Named):
    type: Literal["function"]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: bool = False


class InputGrammar(Body):
    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""


class CustomTool(Named):
    """A tool whose input is free text."""

    type: Literal["custom"]
    description: str | None = None
    format: InputGrammar | None = None
    defer_loading: bool = False


_Member = FunctionTool | CustomTool | OtherType


class NamespaceTool(Named):
    type: Literal["namespace"]
    description: str = ""
    tools: Many[Annotated[_Member, by_type(_Member)]]


class ToolSearchTool(Body):
    """It finds the tools that are deferred."""

    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: dict[str, Any] | None = None


AnyTool = FunctionTool | CustomTool | NamespaceTool | ToolSearchTool | OtherType
_Tools = Annotated[Many[Annotated[AnyTool, by_type(AnyTool)]], Field(max_length=MAX_TOOLS)]


class ChosenTool(Body):
    type: str
    name: str = ""
    namespace: _Namespace = ""


class ResponseToolChoice(ChosenTool):
    # These two are those of the type allowed_tools.
    mode: Literal["auto", "required"] = "auto"
    tools: Many[ChosenTool] = []


class InputText(Body):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class InputRefusal(Body):
    type: Literal["refusal"]
    refusal: str


class InputImage(Body):
    type: Literal["input_image"]
    image_url: str | None = None


AnyPart = InputText | InputRefusal | InputImage | OtherType
_Content = str | Many[Annotated[AnyPart, by_type(AnyPart)]]


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class AgentMessageItem(Body):
    """What one of Codex's agents tells another."""

    type: Literal["agent_message"]
    content: _Content


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: Many[InputText] = []
    summary: Many[InputText] = []
    encrypted_content: str = ""


class CallItem(Named):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    namespace: _Namespace = ""
    # A function has arguments, and a custom tool has input.
    arguments: Any = ""
    input: str = ""


class CallOutputItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: _Content


class ToolSearchCallItem(Body):
    type: Literal["tool_search_call"]
    call_id: str = ""
    arguments: Any = ""


class ToolsItem(Body):
    """Tools that join the conversation on its way."""

    type: Literal["additional_tools", "tool_search_output"]
    call_id: str = ""
    tools: _Tools


AnyItem = (
    MessageItem
    | AgentMessageItem
    | ReasoningItem
    | CallItem
    | CallOutputItem
    | ToolSearchCallItem
    | ToolsItem
    | OtherType
)


class ReasoningOptions(Body):
    effort: Annotated[str, Field(max_length=32)] | None = None


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    description: str | None = None
    definition: dict[str, Any] | None = Field(alias="schema", default=None)
    strict: bool = False


class TextOptions(Body):
    format: TextFormat = TextFormat(type="text")


class Stored(Body):
    """What a gateway with a store has done with the request, for the response to say."""

    previous_response_id: str | None = None
    store: bool = False


class ResponsesRequest(GenerationFields, TemplateFields):
    refused = {
        "conversation": "use previous_response_id, or send the whole conversation as input",
        "prompt": "use instructions and input",
        "messages": "use input",
        "system": "use instructions",
        "max_completion_tokens": "use max_output_tokens",
        "reasoning_effort": "use reasoning.effort",
        "response_format": "use text.format",
    }
    ignored = frozenset(
        """
        access_programs background_options client_metadata context_management image max_tool_calls
        storage_routing stream_options truncation
        """.split()  # noqa: SIM905
    )

    input: str | Annotated[Many[Annotated[AnyItem, by_type(AnyItem)]], Field(max_length=2**15)] = []
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: _Tools = []
    tool_choice: Literal["none", "auto", "required"] | ResponseToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    include: Many[str] = []
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    metadata: dict[str, str] = {}
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    user: str | None = None
    background: bool = False
    previous_response_id: str | None = None
    hotseat_stored: Stored = Stored()

    @model_validator(mode="before")
    @classmethod
    def _typed_references(cls, fields: Any) -> Any:
        """An item that has only an id refers to a stored one."""
        items = fields.get("input") if isinstance(fields, dict) else None
        if not isinstance(items, list):
            return fields
        return fields | {
            "input": [{"type": "item_reference"} if _is_bare_id(each) else each for each in items]
        }


def _is_bare_id(item: object) -> bool:
    return isinstance(item, dict) and "id" in item and not item.get("type") and "role" not in item
