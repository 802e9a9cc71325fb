"""From a request's text or messages to tokens. It blocks, so it runs in a thread."""

from hotseat_engine.front.apis.openai.conversation import Conversation
from hotseat_engine.front.inputs.constraints import ToolUse
from hotseat_engine.front.outputs.parsers.json_parser import Expected
from hotseat_engine.front.prepare import Prepared
from hotseat_engine.front.requests.validation import bad

# /tokenize is asked whether a text fits, so it takes this much even where that is far too long.
_TOKENIZED_CHARACTERS = 2**20


def rendered(prepared: Prepared, body: Conversation, *, with_tools: bool = True) -> str:
    dialect, settings = prepared.dialect, body.template_settings
    if body.continue_final_message and body.add_generation_prompt:
        raise bad("continue_final_message", "it cannot go with add_generation_prompt")
    if body.documents and "documents" not in prepared.tokenizer.template_text:
        raise bad("documents", "this model's chat template has no place for them")
    tools = [tool.for_template() for tool in body.tools if with_tools]
    messages = dialect.shown([message.for_template() for message in body.messages], tools)
    return prepared.tokenizer.render(
        messages, ({"tools": tools} if tools and dialect.shows_tools else {}) | settings
    )


def tokens_of(prepared: Prepared, text: str, param: str, *, special: bool, to_run: bool = True) -> list[int]:
    longest = prepared.setup.footprint.max_model_len
    # Tokenizing megabytes takes seconds and gigabytes, which a hopeless text is not worth.
    if len(text) > max(longest * prepared.tokenizer.longest_token, 0 if to_run else _TOKENIZED_CHARACTERS):
        message = f"{len(text)} characters are far over this model's maximum context length, {longest} tokens"
        raise bad(param, message, "context_length_exceeded")
    return prepared.tokenizer.encode(text, special=special)


def expected_after(prepared: Prepared, prompt: str, tools: ToolUse | None) -> Expected:
    """What a chat's reply may hold, after this rendered prompt."""
    thoughts, end = prepared.dialect.thoughts, prompt.rstrip()
    return Expected(
        thoughts=None if thoughts and end.endswith(thoughts[1]) else thoughts,
        thinking=bool(thoughts and end.endswith(thoughts[0])),
        calls=prepared.dialect.calls if tools else None,
        names=frozenset(function.name for function in tools.functions) if tools else frozenset(),
        single_call=bool(tools and tools.single),
    )
