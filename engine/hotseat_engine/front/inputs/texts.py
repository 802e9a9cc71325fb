"""Makes the tokens of texts to embed and of pairs to score, as sentence-transformers does.

The tokenizer's own truncation is a setting that all threads would share. So each text is tokenized bare, cut
here, and then put in the frame of special tokens that the tokenizer would have given it.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import cast

from hotseat_engine.front.outputs.row_stream import pack_texts
from hotseat_engine.front.prepare import Prepared
from hotseat_engine.front.requests.intake import in_thread
from hotseat_engine.front.requests.pooling import PoolingRequest, Truncation
from hotseat_engine.front.requests.validation import invalid
from hotseat_engine.ipc.messages import TOKEN_BYTES, Texts
from hotseat_shared.http.refusal import CONTEXT_LENGTH_EXCEEDED, Refusal

# A query counts once for each document, so the body's size does not bound a request's tokens.
MAX_TOKENS = 2**25
# A thread tokenizes about this many characters at a time. Each input counts for a few more than it has.
_BATCH_CHARACTERS, _INPUT_CHARACTERS = 2**17, 64
# A text is tokenized whole if it has at most this many characters, or this many for each token that fits.
_WHOLE_CHARACTERS, _TOKEN_CHARACTERS = 2**14, 8
# A cut between two characters changes no token that is further from it than this.
_MARGIN_TOKENS = 128
# LangChain sends the ids of OpenAI's tokenizer by default.
_IDS_ADVICE = "Send text, or this model's own ids; in LangChain, set check_embedding_ctx_length=False."


async def tokenize_texts(prepared: Prepared, request: PoolingRequest, first: int = 0) -> Texts:
    """The inputs from `first` on. All are checked before any runs, so a bad one wakes no model."""
    tokenizer, parts, size = _InputTokenizer(prepared, request), [], 0
    for batch, characters in _batches(request, first):
        parts.append(await in_thread(min(characters, _BATCH_CHARACTERS), tokenizer.tokenize, batch))
        if (size := size + len(parts[-1].tokens)) > TOKEN_BYTES * MAX_TOKENS:
            raise Refusal(413, f"the request has more than {MAX_TOKENS} tokens; send it in parts")
    return await in_thread(_BATCH_CHARACTERS, _joined, parts) if parts[1:] else _joined(parts)


def _batches(request: PoolingRequest, first: int) -> Iterator[tuple[range, int]]:
    """Runs of inputs, each with its size."""
    queries, size = request.queries, 0
    for index in range(first, len(request.inputs)):
        query = queries[index % len(queries)] if queries else ""
        size += _INPUT_CHARACTERS + len(request.inputs[index]) + len(query) + len(request.prompt or "")
        if size >= _BATCH_CHARACTERS or index + 1 == len(request.inputs):
            yield range(first, index + 1), size
            first, size = index + 1, 0


def _joined(parts: list[Texts]) -> Texts:
    return Texts(
        tokens=b"".join([part.tokens for part in parts]),
        lengths=b"".join([part.lengths for part in parts]),
        types=b"".join([part.types for part in parts]),
        unpooled=parts[0].unpooled if parts else 0,
    )


class _InputTokenizer:
    """Tokenizes the inputs of one request, a batch at a time. `tokenize` blocks, so it runs in a thread."""

    def __init__(self, prepared: Prepared, request: PoolingRequest) -> None:
        assert prepared.text is not None
        self._settings = prepared.text
        self._tokenizer = prepared.tokenizer
        self._vocabulary = prepared.setup.spec.vocab_size
        self._request = request
        self._truncation = request.truncation or Truncation()
        longest = prepared.setup.footprint.max_model_len
        self._limit = min(self._truncation.tokens or longest, longest)
        self._prompt = self._chosen_prompt()

    def tokenize(self, batch: range) -> Texts:
        inputs = self._request.inputs[batch.start : batch.stop]
        if not isinstance(inputs[0], str):
            return self._of_ids(batch, cast(list[list[int]], inputs))
        texts = cast(list[str], inputs)
        if self._settings.templated:
            return self._of_template(batch, texts)
        return self._of_pairs(batch, texts) if self._request.queries else self._of_texts(batch, texts)

    def _chosen_prompt(self) -> str:
        prompts, name, given = self._settings.prompts, self._request.prompt_name, self._request.prompt
        if name is None:
            return self._settings.default_prompt if given is None else given
        if name not in prompts:
            known = ", ".join(prompts) or "none"
            raise invalid("prompt_name", f"this model has no prompt named {name:.80}; it has: {known}")
        return prompts[name]

    # Each kind of input.

    def _of_ids(self, batch: range, inputs: Sequence[list[int]]) -> Texts:
        """Token ids are run as they are, with no special tokens or prompt added."""
        if self._request.prompt_name is not None:
            raise invalid("prompt_name", "it cannot go with token ids; send text")
        for index, ids in zip(batch, inputs, strict=True):
            if ids and not 0 <= min(ids) <= max(ids) < self._vocabulary:
                cause = f"it has a token id outside the vocabulary of {self._vocabulary}. {_IDS_ADVICE}"
                raise invalid(self._name(index), cause)
        return self._packed(batch, [self._cut(ids, self._room(0)) for ids in inputs])

    def _of_texts(self, batch: range, texts: Sequence[str]) -> Texts:
        before, after = self._tokenizer.frames[1].tokens if self._request.add_special_tokens else ([], [])
        room, unpooled = self._room(len(before) + len(after)), 0
        if self._prompt and not self._settings.include_prompt:
            unpooled = len(before) + len(self._encode([self._prompt])[0]) + max(len(after) - 1, 0)
        bare = self._encode([self._prompt + text for text in texts], self._truncation.left)
        return self._packed(batch, [before + self._cut(ids, room) + after for ids in bare], unpooled=unpooled)

    def _of_pairs(self, batch: range, documents: Sequence[str]) -> Texts:
        frame, truncation = self._tokenizer.frames[2], self._truncation
        before, between, after = frame.tokens
        room = self._room(sum(map(len, frame.tokens)))
        firsts = self._queries(batch) if self._request.queries[1:2] else self._only_query * len(batch)
        seconds = self._starts(documents, truncation.document_tokens)
        rows, types = [], []
        for first, second in zip(firsts, seconds, strict=True):
            kept = _longest_first(len(first), len(second), room)
            query, document = self._cut(first, kept[0]), self._cut(second, kept[1])
            rows.append(before + query + between + document + after)
            types.append(frame.types(len(query), len(document)))
        return self._packed(batch, rows, types)

    def _queries(self, batch: range) -> list[list[int]]:
        queries = [self._prompt + self._request.queries[index] for index in batch]
        return self._starts(queries, self._truncation.query_tokens)

    @cached_property
    def _only_query(self) -> list[list[int]]:
        """A query that all the documents share is tokenized once."""
        return self._queries(range(1))

    def _of_template(self, batch: range, texts: Sequence[str]) -> Texts:
        """A decoder answers at its template's last token, so truncation keeps the template's own end."""
        queries = self._request.queries
        queries = queries[batch.start : batch.stop] if len(queries) > 1 else queries
        queries = self._shortened(queries, self._truncation.query_tokens)
        texts = self._shortened(texts, self._truncation.document_tokens)
        contents = [queries * (len(texts) // len(queries)), texts] if queries else [texts]
        rows = self._tokenizer.encode_all([self._render(*each) for each in zip(*contents, strict=True)])
        if self._request.truncation and max(map(len, rows)) > self._limit:
            own = self._template_tokens(len(contents))
            start, end = (own, self._room(own)) if self._truncation.left else (self._room(own), own)
            rows = [row[:start] + row[len(row) - end :] if len(row) > self._limit else row for row in rows]
        return self._packed(batch, rows)

    def _template_tokens(self, texts: int) -> int:
        """How many tokens two different inputs have in common, at the end from which they would be cut."""
        step = 1 if self._truncation.left else -1
        one, other = self._tokenizer.encode_all([self._render(*[text] * texts) for text in ("0", "1 2")])
        pairs = enumerate(zip(one[::step], other[::step], strict=False))
        return next((count for count, (first, second) in pairs if first != second), 0)

    @cached_property
    def _instruction(self) -> str:
        return self._clipped(self._prompt, left=False)

    def _render(self, *contents: str) -> str:
        roles = ("query", "document") if contents[1:] else ("user",)
        system = [("system", self._instruction)] if self._prompt else []
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._settings.structured else text}
            for role, text in (*system, *zip(roles, contents, strict=True))
        ]
        return self._tokenizer.render(messages, self._settings.template_variables, self._request.param)

    # Lengths.

    def _encode(self, texts: Sequence[str], left: bool = False) -> list[list[int]]:
        return self._tokenizer.encode_all([self._clipped(text, left) for text in texts])

    def _starts(self, texts: Sequence[str], tokens: int | None) -> list[list[int]]:
        if tokens is None:
            return self._encode(texts, self._truncation.left)
        return [ids[:tokens] for ids in self._encode(texts)]

    def _shortened(self, texts: Sequence[str], tokens: int | None) -> list[str]:
        """As `_starts`, for texts that have yet to pass a template."""
        if tokens is None:
            return [self._clipped(text, self._truncation.left) for text in texts]
        return [
            self._tokenizer.decode(ids[:tokens]) if len(ids) > tokens else self._clipped(text, left=False)
            for text, ids in zip(texts, self._encode(texts), strict=True)
        ]

    def _clipped(self, text: str, left: bool) -> str:
        """Enough of a text to show that it is too long. Tokenizing megabytes takes seconds and gigabytes."""
        size = max(self._limit * _TOKEN_CHARACTERS, _WHOLE_CHARACTERS)
        while size < len(text):
            part = text[-size:] if left else text[:size]
            if len(self._tokenizer.encode(part, special=False)) > self._limit + _MARGIN_TOKENS:
                return self._tokenizer.literal(part)
            size *= 4
        return self._tokenizer.literal(text)

    def _room(self, special: int) -> int:
        """The tokens of text that an input may keep beside this many of its frame or its template."""
        if self._truncation.tokens and self._limit <= special:
            message = f"it leaves no room for text beside the {special} tokens that this model adds"
            raise invalid("truncate_prompt_tokens", message)
        return max(self._limit - special, 0)

    def _cut(self, ids: list[int], room: int) -> list[int]:
        if len(ids) <= room or self._request.truncation is None:
            return ids
        return ids[len(ids) - room :] if self._truncation.left else ids[:room]

    def _packed(
        self, batch: range, rows: list[list[int]], types: Sequence[bytes] = (), unpooled: int = 0
    ) -> Texts:
        for index, row in zip(batch, rows, strict=True):
            if not row:
                raise invalid(self._name(index), "it is empty, and has no tokens")
            if len(row) > self._limit:
                raise self._too_long(index, len(row))
            if (last := max(row)) >= self._vocabulary:
                cause = (
                    f"it has the token {self._tokenizer.name_of(last)}, for which the model has no weights"
                )
                raise invalid(self._name(index), cause)
        return pack_texts(rows, types, unpooled)

    def _too_long(self, index: int, tokens: int) -> Refusal:
        queries = self._request.queries
        size = len(self._request.inputs[index]) + (len(queries[index % len(queries)]) if queries else 0)
        # A longer text may have been clipped.
        count = f"at least {tokens}" if size + len(self._prompt) > _WHOLE_CHARACTERS else tokens
        message = (
            f"{'with its query, ' * bool(queries)}it has {count} tokens, and this model's maximum context "
            f"length is {self._limit} tokens. Shorten it, or set truncate_prompt_tokens to -1."
        )
        return invalid(self._name(index), message, CONTEXT_LENGTH_EXCEEDED)

    def _name(self, index: int) -> str:
        return f"{self._request.param}.{index}"


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The tokens that each text of a pair may keep. The longer gives way, until each has half of the room."""
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)
