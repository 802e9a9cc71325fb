"""The bodies of requests to /v1/messages and its count_tokens, with vLLM's additions."""

from typing import Annotated, Any, Literal

from pydantic import Field

from hotseat_engine.front.apis.openai.conversation import Named, TemplateFields
from hotseat_engine.front.apis.openai.protocol import GenerationFields, StopStrings
from hotseat_engine.front.apis.unions import OtherType, by_type
from hotseat_engine.front.requests.validation import Body, Many


class InputSchemaTool(Named):
    type: Literal["custom"] = "custom"
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False
    defer_loading: bool = False
    eager_input_streaming: bool = False


AnyTool = InputSchemaTool | OtherType
_Tool = Annotated[AnyTool, by_type(AnyTool)]


class MessagesToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class TextBlock(Body):
    type: Literal["text"]
    text: str


class ImageSource(Body):
    type: str
    media_type: Annotated[str, Field(pattern=r"^[^,]{0,256}$")] = ""
    data: str = ""
    url: str = ""


class ImageBlock(Body):
    type: Literal["image"]
    source: ImageSource


_Plain = TextBlock | ImageBlock | OtherType


class DocumentSource(Body):
    type: str
    data: str = ""
    content: str | Many[Annotated[_Plain, by_type(_Plain)]] = ""


class DocumentBlock(Body):
    type: Literal["document"]
    source: DocumentSource
    title: str = ""
    context: str = ""


class SearchResultBlock(Body):
    type: Literal["search_result"]
    source: str
    title: str
    content: Many[TextBlock]


class ToolReferenceBlock(Body):
    """In a tool's result, it loads a tool that was deferred."""

    type: Literal["tool_reference"]
    tool_name: str


_Shown = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock | OtherType


class ThinkingBlock(Body):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(Named):
    type: Literal["tool_use"]
    id: str
    input: Any = ""


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Many[Annotated[_Shown, by_type(_Shown)]] = ""
    is_error: bool = False


class ChangedTool(Body):
    """Either the name of one of the request's tools, or a new tool."""

    name: str = ""
    definition: _Tool | None = None


class ToolChangeBlock(Body):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


AnyBlock = _Shown | ThinkingBlock | ToolUseBlock | ToolResultBlock | ToolChangeBlock


class OutputFormat(Body):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: Annotated[str, Field(max_length=32)] | None = None
    format: OutputFormat | None = None


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Annotated[AnyBlock, by_type(AnyBlock)]] = ""
    # A system message may be meant only until the user's next message.
    clear_at: Literal["next_user_message", "never"] = "never"

    @property
    def blocks(self) -> list[AnyBlock]:
        return [TextBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str = "summarized"


class CountTokensRequest(GenerationFields, TemplateFields):
    refused = {
        "container": "nothing here runs code",
        "prompt": "use messages",
        "max_completion_tokens": "use max_tokens",
        "reasoning_effort": "use output_config.effort",
        "response_format": "use output_config.format",
    }
    ignored = frozenset(
        """
        anthropic_beta anthropic_version cache_control context_management diagnostics inference_geo speed
        stream_options user_profile_id workspace_id
        """.split()  # noqa: SIM905
    )

    messages: Annotated[Many[InputMessage], Field(min_length=1, max_length=2**15)]
    system: str | Many[TextBlock] = ""
    tools: Annotated[Many[_Tool], Field(max_length=2**12)] = []
    tool_choice: MessagesToolChoice = MessagesToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    # The earlier place of `output_config.format`.
    output_format: OutputFormat | None = None
    mcp_servers: Many[Any] = []
    stop_sequences: StopStrings = []


class MessagesRequest(CountTokensRequest):
    # Zero asks only for the prompt to be cached.
    max_tokens: Annotated[int, Field(ge=0)]
