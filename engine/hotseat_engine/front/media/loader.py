"""Makes a request's pictures off the event loop, and bounds the host memory that all requests' take.

aiohttp and Pillow are imported when they are first needed. The first would slow every front's start, and the
GPU kit has no room for the second.
"""

import asyncio
import contextlib
import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from hotseat_engine.config.options import Options
from hotseat_engine.front.media.processors import ImageProcessor, Picture
from hotseat_engine.front.media.urls import BadImage, data_of, is_remote
from hotseat_engine.front.requests.intake import in_thread
from hotseat_engine.front.requests.request import ImageUrl
from hotseat_engine.front.requests.standing import FairSemaphore
from hotseat_engine.front.requests.validation import invalid
from hotseat_shared.http.refusal import CONTEXT_LENGTH_EXCEEDED
from hotseat_shared.sizes import format_size

# Pillow releases the GIL as it decodes and resizes. That takes up to 16 bytes a pixel, so pictures larger
# than a phone's usual ones take turns.
_LARGE_PIXELS = 2**24
_SMALL = ThreadPoolExecutor(2, "images")
_LARGE = ThreadPoolExecutor(1, "large-images")
# A fetched file is in no request's body, so the limit on open bodies does not count it.
_FETCHING_AT_ONCE = 8


@dataclass(frozen=True)
class _File:
    """An image's file, of which only the header has been read."""

    param: str
    data: bytes
    digest: bytes
    pixels: int
    tile_bytes: int


class ImageLoader:
    """Owns the room for open requests' tiles, and a cache of the latest pictures.

    A chat sends all of its images again with each turn, and the cache saves decoding them again. A request
    for whose tiles there is no room waits until earlier ones have ended, and keys take turns at that.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self._fetching = FairSemaphore(_FETCHING_AT_ONCE)
        self._queue = FairSemaphore()
        self._freed = asyncio.Event()
        self._open_bytes = 0
        # By their files' digests. The least recently used comes first.
        self._cache: dict[bytes, Picture] = {}
        self._cached_bytes = 0

    async def load(
        self,
        processor: ImageProcessor | str,
        images: list[ImageUrl],
        held: contextlib.ExitStack,
        *,
        choices: int = 1,
        max_tokens: int | None = None,
    ) -> list[Picture]:
        """The pictures keep their room until `held` is closed. The worker gets a copy for each choice."""
        processor = self._checked(processor, images)
        remote = self._remote(images)
        async with self._fetching if remote else contextlib.nullcontext():
            fetched = await self._fetch(remote) if remote else {}
            size = sum(len(image.url) for image in images)
            files = await in_thread(size, _files, processor, images, fetched)
            await self._reserve(sum(file.tile_bytes for file in files), choices, processor.room.open, held)
            pictures, tokens = [], 0
            for file in files:
                pictures.append(await self._picture(processor, file))
                tokens += pictures[-1].tokens
                if max_tokens is not None and tokens > max_tokens:
                    message = (
                        f"up to this one, the images take {tokens} tokens, and this model's maximum context "
                        f"length is {max_tokens}. Send fewer images, or smaller ones."
                    )
                    raise invalid(file.param, message, CONTEXT_LENGTH_EXCEEDED)
        return pictures

    def _checked(self, processor: ImageProcessor | str, images: list[ImageUrl]) -> ImageProcessor:
        if len(images) > (most := self._options.max_images):
            message = (
                f"--limit-mm-per-prompt allows {most} images in a request, and this one has {len(images)}"
            )
            raise invalid(images[most].param, message)
        if isinstance(processor, str):
            raise invalid(images[0].param, f"this model takes no images: {processor}")
        return processor

    def _remote(self, images: list[ImageUrl]) -> list[ImageUrl]:
        """The images to fetch. A host that is not allowed is refused before any download or wait."""
        remote = [image for image in images if is_remote(image.url)]
        for image in remote:
            from hotseat_engine.front.media.fetching import allowed_url

            with _naming(image.param):
                allowed_url(image.url, self._options.allowed_media_domains)
        return remote

    async def _fetch(self, images: list[ImageUrl]) -> dict[str, bytes]:
        """Returns the files by their URLs. The first failure ends the other downloads."""
        from hotseat_engine.front.media.fetching import Fetcher

        async def fetch(image: ImageUrl) -> tuple[str, bytes]:
            with _naming(image.param):
                return image.url, await fetcher.fetch(image.url)

        distinct = {image.url: image for image in images}
        async with Fetcher(self._options.allowed_media_domains) as fetcher:
            try:
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(fetch(image)) for image in distinct.values()]
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        return dict(task.result() for task in tasks)

    async def _reserve(self, size: int, choices: int, room: int, held: contextlib.ExitStack) -> None:
        if (needed := size * choices) > room:
            param = "messages" if size > room else "n"
            raise invalid(
                param,
                f"resized, the images take {format_size(size)} for each choice, and a request may have "
                f"{format_size(room)}; send fewer images, or ask for fewer choices",
            )
        async with self._queue:
            while self._open_bytes + needed > room:
                self._freed.clear()
                await self._freed.wait()
            self._open_bytes += needed
            held.callback(self._release, needed)

    def _release(self, size: int) -> None:
        self._open_bytes -= size
        self._freed.set()

    async def _picture(self, processor: ImageProcessor, file: _File) -> Picture:
        if (picture := self._cache.get(file.digest)) is None:
            threads = _LARGE if file.pixels > _LARGE_PIXELS else _SMALL
            with _naming(file.param):
                picture = await asyncio.get_running_loop().run_in_executor(
                    threads, _picture_of, processor, file.data
                )
        if self._cache.pop(file.digest, None) is None:
            self._cached_bytes += picture.size
        self._cache[file.digest] = picture
        while self._cached_bytes > processor.room.cached:
            self._cached_bytes -= self._cache.pop(next(iter(self._cache))).size
        return picture


def _files(processor: ImageProcessor, images: list[ImageUrl], fetched: dict[str, bytes]) -> list[_File]:
    from hotseat_engine.front.media.decoding import size_of

    files = []
    for image in images:
        with _naming(image.param):
            data = fetched[image.url] if is_remote(image.url) else data_of(image.url)
            width, height = size_of(data)
            tile_bytes = 3 * processor.tile_pixels(width, height)
        files.append(_File(image.param, data, hashlib.sha256(data).digest(), width * height, tile_bytes))
    return files


def _picture_of(processor: ImageProcessor, data: bytes) -> Picture:
    from hotseat_engine.front.media.decoding import decoded

    return processor.picture_of(decoded(data))


@contextlib.contextmanager
def _naming(param: str) -> Iterator[None]:
    try:
        yield
    except BadImage as error:
        raise invalid(param, str(error), "invalid_image") from None
