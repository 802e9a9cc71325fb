"""Tokenizes a rendered chat for a model that takes images, and gives each tile its run of tokens."""

import re
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from hotseat_engine.front.media.processors import ImageProcessor, Picture
from hotseat_engine.front.requests.request import IMAGE_MARK
from hotseat_engine.front.tokenizer import Tokenizer
from hotseat_engine.ipc.messages import Tile


def tokens_with_tiles(
    prompt: str,
    pictures: Sequence[Picture],
    processor: ImageProcessor,
    tokenizer: Tokenizer,
    encode: Callable[[str], list[int]],
) -> tuple[list[int], tuple[Tile, ...]]:
    """The tokens equal those of transformers' processor, except that a spelled image token stays text.

    The whole prompt is tokenized at once, because a picture's line breaks may merge with those beside it.
    """
    names = {processor.token, processor.marker.placeholder}
    pattern = re.compile("|".join(map(re.escape, names)))
    texts: list[str] = []
    # What each such token in the texts becomes: a tile's run, itself (None), or its letters' tokens.
    meanings: list[Tile | list[int] | None] = []
    spelled = {name: _as_text(name, tokenizer) for name in names if name in prompt}
    for index, piece in enumerate(IMAGE_MARK.split(prompt)):
        if index % 2:
            picture = pictures[int(piece)]
            texts.append(picture.text)
            own = iter(picture.tiles)
            meanings += (
                next(own) if name == processor.token else None for name in pattern.findall(texts[-1])
            )
        else:
            texts.append(piece)
            meanings += (spelled[name] for name in pattern.findall(piece))
    tokens = encode("".join(texts))
    if not meanings:
        return tokens, ()
    return _expanded(tokens, {tokenizer.marker_id(name) for name in names}, iter(meanings))


def _as_text(name: str, tokenizer: Tokenizer) -> list[int]:
    return [token for part in (name[:1], name[1:]) for token in tokenizer.encode(part, special=False)]


def _expanded(
    tokens: list[int], ids: set[int | None], meanings: Iterator[Tile | list[int] | None]
) -> tuple[list[int], tuple[Tile, ...]]:
    expanded: list[int] = []
    tiles = []
    for token in tokens:
        meaning = next(meanings, None) if token in ids else None
        if isinstance(meaning, Tile):
            tiles.append(replace(meaning, start=len(expanded)))
            expanded += [token] * (meaning.rows * meaning.columns)
        else:
            expanded += meaning or [token]
    return expanded, tuple(tiles)
