"""Makes functions of the tools of a request, since functions are all that a chat template can show."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from hotseat_engine.front.apis.responses.protocol import (
    MAX_TOOLS,
    AnyTool,
    CustomTool,
    FunctionTool,
    NamespaceTool,
    ResponsesRequest,
    ToolSearchTool,
    ToolsItem,
)
from hotseat_engine.front.apis.tools import by_name, check_hosted_tools
from hotseat_engine.front.apis.unions import OtherType
from hotseat_engine.front.requests.request import Function
from hotseat_engine.front.requests.validation import invalid

TOOL_SEARCH = "tool_search"
# A custom tool is shown as a function with this one parameter.
INPUT = "input"
_FREE_TEXT = {
    "type": "object",
    "properties": {INPUT: {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": [INPUT],
}
# OpenAI's name for the namespace of the tools that have none.
_DEFAULT_NAMESPACE = "functions"


@dataclass(frozen=True)
class ClientTool:
    """A tool that the client runs: how the model sees it, and how the client wants a call of it."""

    function: Function
    item_type: Literal["function_call", "custom_tool_call", "tool_search_call"]
    name: str
    namespace: str = ""
    deferred: bool = False


def function_name(namespace: str, name: str) -> str:
    """A dot would be the natural joint, but some models' formats of calls do not allow one in a name."""
    return name if namespace in ("", _DEFAULT_NAMESPACE) else f"{namespace.rstrip('_')}__{name.lstrip('_')}"


def toolbox_of(body: ResponsesRequest) -> dict[str, ClientTool]:
    """The tools that the model is shown, by their functions' names."""
    hosted: dict[str, str] = {}
    listed = list(_client_tools(body.tools, "tools", hosted))
    by_name(tool.function for tool in listed)
    found: list[ClientTool] = []
    for index, item in enumerate([] if isinstance(body.input, str) else body.input):
        if isinstance(item, ToolsItem):
            tools = found if item.type == "tool_search_output" else listed
            tools += _client_tools(item.tools, f"input.{index}.tools", hosted)
    if len(listed) + len(found) + len(hosted) > MAX_TOOLS:
        raise invalid("tools", f"there are more than {MAX_TOOLS}, with those in namespaces and in the input")
    check_hosted_tools(hosted, beside_functions=bool(listed or found))
    # A deferred tool waits until the client's search has found it. With no such search, nothing would.
    if any(tool.item_type == "tool_search_call" for tool in listed):
        listed = [tool for tool in listed if not tool.deferred]
    return {tool.function.name: tool for tool in (*listed, *found)}


def is_hosted(tool: AnyTool) -> bool:
    return isinstance(tool, OtherType) or (isinstance(tool, ToolSearchTool) and tool.execution == "server")


def _client_tools(tools: list[AnyTool], param: str, hosted: dict[str, str]) -> Iterator[ClientTool]:
    """The types of the other tools are added to `hosted`, by their parameters."""
    for index, tool in enumerate(tools):
        if is_hosted(tool):
            hosted[f"{param}.{index}"] = tool.type
        elif isinstance(tool, NamespaceTool):
            members = _client_tools([*tool.tools], f"{param}.{index}.tools", hosted)
            # The namespace's own description is shown once.
            for position, member in enumerate(members):
                yield _within(tool.name, member, "" if position else tool.description)
        elif isinstance(tool, ToolSearchTool):
            function = Function(TOOL_SEARCH, tool.description, tool.parameters)
            yield ClientTool(function, "tool_search_call", TOOL_SEARCH)
        elif isinstance(tool, CustomTool):
            function = Function(tool.name, _with_grammar(tool), _FREE_TEXT)
            yield ClientTool(function, "custom_tool_call", tool.name, deferred=tool.defer_loading)
        elif isinstance(tool, FunctionTool):
            function = Function(tool.name, tool.description, tool.parameters, tool.strict)
            yield ClientTool(function, "function_call", tool.name, deferred=tool.defer_loading)


def _within(namespace: str, tool: ClientTool, preface: str) -> ClientTool:
    description = _paragraphs(preface, tool.function.description)
    function = replace(tool.function, name=function_name(namespace, tool.name), description=description)
    return replace(tool, function=function, namespace=namespace)


def _with_grammar(tool: CustomTool) -> str | None:
    grammar = tool.format
    if grammar is None or grammar.type == "text":
        return tool.description
    rule = f"The value of `{INPUT}` must match this {grammar.syntax} grammar:\n{grammar.definition}"
    return _paragraphs(tool.description, rule)


def _paragraphs(*texts: str | None) -> str | None:
    return "\n\n".join(filter(None, texts)) or None
