"""Tells that a chat of many messages cannot fit a context, without rendering it.

The bound counts only what the template is seen to keep of early messages: the frame of each exchange, and a
user's text. It counts no assistant's text, since a template may drop the reasoning in that.
"""

from functools import lru_cache
from itertools import pairwise

from hotseat_engine.front.chat.format import ChatFormat
from hotseat_engine.front.chat.history import Accepts, Message
from hotseat_engine.front.chat.probe import FUNCTION, rendered
from hotseat_engine.front.inputs.overlong import far_over
from hotseat_engine.front.requests.request import Chat
from hotseat_engine.front.tokenizer import Tokenizer

# A chat of so few messages is quick to render with any template.
_FEW_MESSAGES = 256
# Any other variable may tell a template to drop messages.
_KNOWN_VARIABLES = {"add_generation_prompt", "continue_final_message", "enable_thinking", "reasoning_effort"}
_ASK: Message = {"role": "user", "content": "."}
_REPLY: Message = {"role": "assistant", "content": "."}
_CALL = _REPLY | {"content": "", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": {}}}]}
_RESULT: Message = {"role": "tool", "content": "."}


def cannot_fit(chat: Chat, format: ChatFormat, max_tokens: int) -> bool:
    variables = format.defaults | chat.template_kwargs
    if len(chat.messages) <= _FEW_MESSAGES or variables.keys() - _KNOWN_VARIABLES:
        return False
    questions, calls = [], 0
    for first, second in pairwise(chat.messages):
        roles = first["role"], second["role"]
        if roles == ("user", "assistant") and first["content"].strip() and second["content"].strip():
            questions.append(first["content"].strip())
        calls += roles == ("assistant", "tool") and "tool_calls" in first
    accepts = format.with_tools if chat.tools else format.without_tools
    per_question, per_call = _frames(format.tokenizer, accepts, bool(chat.tools))
    room = max_tokens - per_question * len(questions) - per_call * calls
    return room < 0 or (per_question > 0 and far_over("".join(questions), room, format.tokenizer))


@lru_cache(maxsize=2)
def _frames(tokenizer: Tokenizer, accepts: Accepts, with_tools: bool) -> tuple[int, int]:
    """The fewest tokens that a question with its reply adds to a long chat, and a call with its result."""

    def added_by(exchange: list[Message]) -> int:
        count, tools = _FEW_MESSAGES // 4, [FUNCTION] if with_tools else []
        chats = ([_ASK, *exchange * times, _REPLY, _ASK] for times in (count, 2 * count))
        short, long = (
            tokenizer.encode(rendered(tokenizer, each, tools, accepts), special=False) for each in chats
        )
        return (len(long) - len(short)) // count

    # The two texts are no part of the frame. A call's frame varies with its id and name, so half counts.
    return max(added_by([_REPLY, _ASK]) - 2, 0), max(added_by([_CALL, _RESULT]) // 2, 0)
