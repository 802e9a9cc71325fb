"""Builds the messages of a chat from an API in which a turn is a run of items or blocks."""

from collections.abc import Iterable
from typing import Any

from hotseat_engine.front.requests.request import PART_BREAK, Chat, Function, ImageUrl, image_mark

Part = str | ImageUrl


def marked_text(parts: list[Part], images: list[ImageUrl]) -> str:
    """One message's text, with a mark for each image, which it adds to `images`."""
    part_break = "\n" if all(isinstance(part, str) for part in parts) else PART_BREAK
    text, after_text = [], False
    for part in parts:
        if isinstance(part, str):
            text.append(part_break * after_text + part)
        else:
            text.append(image_mark(len(images)))
            images.append(part)
        after_text = isinstance(part, str)
    return "".join(text)


class Transcript:
    """Owns a conversation while it is read, in order.

    A chat template wants one message for all that the assistant thought, said and called in a turn, and
    then the results of those calls. So the assistant's pieces are joined until somebody else speaks, and a
    result goes behind its call, even if an agent has put a reminder between the two.
    """

    def __init__(self) -> None:
        # Each message, with the results that follow it.
        self._exchanges: list[tuple[dict[str, Any], list[dict[str, Any]]]] = []
        self._results_by_call: dict[str, list[dict[str, Any]]] = {}
        self._images: list[ImageUrl] = []

    def say(self, role: str, parts: list[Part]) -> None:
        text = marked_text(parts, self._images)
        if role == "assistant":
            self._reply()["content"].append(text)
        elif text or role != "system":
            self._exchanges.append(({"role": role, "content": text}, []))

    def think(self, text: str) -> None:
        if text:
            self._reply().setdefault("reasoning", []).append(text)

    def call(self, call_id: str, name: str, arguments: Any) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._reply().setdefault("tool_calls", []).append(call)
        self._results_by_call[call_id] = self._exchanges[-1][1]

    def result(self, call_id: str, parts: list[Part]) -> None:
        result = {"role": "tool", "tool_call_id": call_id, "content": marked_text(parts, self._images)}
        if call_id in self._results_by_call:
            self._results_by_call.pop(call_id).append(result)
        else:
            self._exchanges.append((result, []))

    def messages(self) -> list[dict[str, Any]]:
        return [each for head, results in self._exchanges for each in (_joined(head), *results)]

    def chat(self, param: str, tools: Iterable[Function], variables: dict[str, Any]) -> Chat:
        opening = {"add_generation_prompt": True, "continue_final_message": False}
        return Chat(param, self.messages(), list(tools), [], opening | variables, images=self._images)

    def _reply(self) -> dict[str, Any]:
        """The assistant's message of this turn. Its content and its reasoning are lists until `messages`."""
        if not self._exchanges or self._exchanges[-1][0]["role"] != "assistant" or self._exchanges[-1][1]:
            self._exchanges.append(({"role": "assistant", "content": []}, []))
        return self._exchanges[-1][0]


def _joined(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] != "assistant":
        return message
    joined = message | {"content": "\n\n".join(filter(None, message["content"]))}
    if reasoning := "\n\n".join(message.get("reasoning", ())):
        # Templates look for earlier reasoning under either name.
        joined |= {"reasoning": reasoning, "reasoning_content": reasoning}
    return joined
