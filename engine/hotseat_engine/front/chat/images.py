"""Shows a chat's images to its template, and finds their places in the prompt that it renders.

In a message's text, a mark stands for each image, so `history.py` moves images as it moves text. The template
gets parts in their place, as it does from transformers. The prompt then gets the marks back, which tells its
images from a client's text that merely spells a placeholder.
"""

import secrets
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from hotseat_engine.front.chat.history import Accepts, Message, fitted
from hotseat_engine.front.chat.probe import FUNCTION, conversation
from hotseat_engine.front.outputs.parsers.json_calls import HERMES
from hotseat_engine.front.requests.request import IMAGE_MARK, PART_BREAK, ImageMarker, image_mark
from hotseat_engine.front.requests.validation import invalid
from hotseat_engine.front.tokenizer import Tokenizer
from hotseat_shared.http.refusal import Refusal

# While the template runs, this stands for a placeholder that the client has spelled.
_SPELLED = secrets.token_hex(12)


@dataclass(frozen=True)
class ImageTemplate:
    """A chat template, with what it does with images."""

    tokenizer: Tokenizer
    marker: ImageMarker
    # The roles whose image parts it shows. It would drop or refuse another's, so those go into the text.
    roles: frozenset[str]

    @classmethod
    def of(cls, tokenizer: Tokenizer, marker: ImageMarker, accepts: Accepts) -> Self:
        """`accepts` is what the template accepts in a chat that has tools."""
        messages, variables = fitted(conversation("s u a u c r"), [FUNCTION], accepts, HERMES)
        roles = set()
        for role in {message["role"] for message in messages}:
            first = next(message for message in messages if message["role"] == role)
            parts = [{"type": "text", "text": "Probed"}, {"type": "image"}]
            tried = [each | {"content": parts} if each is first else each for each in messages]
            with suppress(Refusal):
                if tokenizer.render(tried, variables).count(marker.placeholder) == 1:
                    roles.add(role)
        return cls(tokenizer, marker, frozenset(roles))

    def render(self, messages: list[Message], variables: dict[str, Any], param: str) -> str:
        """The prompt, with each image's mark in the place of its placeholder."""
        marks: list[str] = []
        shown = [self._shown(message, marks) for message in self._escaped(messages)]
        prompt = self.tokenizer.render(shown, self._escaped(variables), param)
        texts = prompt.split(self.marker.placeholder)
        if len(texts) != len(marks) + 1:
            raise invalid(param, f"the chat template shows {len(texts) - 1} images for its {len(marks)}")
        prompt = "".join(text + mark for text, mark in zip(texts, [*marks, ""], strict=True))
        return prompt.replace(_SPELLED, self.marker.placeholder)

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._escaped, value))
        return value.replace(self.marker.placeholder, _SPELLED) if isinstance(value, str) else value

    def _shown(self, message: Message, marks: list[str]) -> Message:
        """The message as the template takes it. Its images are added to `marks`."""
        content = message["content"]
        # `fitted` leaves the text as it is, or makes it the last of a list of parts.
        others, text = ([], content) if isinstance(content, str) else (content[:-1], content[-1]["text"])
        if not (numbers := IMAGE_MARK.findall(text)):
            return message
        marks += (image_mark(int(number)) for number in numbers)
        if message["role"] in self.roles:
            return message | {"content": [*others, *_parts(text)]}
        text = IMAGE_MARK.sub(lambda _: self.marker.written, text).replace(PART_BREAK, "\n")
        return message | {"content": text if isinstance(content, str) else [*others, _text_part(text)]}


def _parts(text: str) -> list[dict[str, str]]:
    parts = []
    for index, between in enumerate(IMAGE_MARK.split(text)[::2]):
        if index:
            parts.append({"type": "image"})
        parts += map(_text_part, filter(None, between.split(PART_BREAK)))
    return parts


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
