"""Reads tekken.json, and makes a tokenizer of it."""

import codecs
import re
from functools import cached_property
from pathlib import Path

import msgspec
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

_VERSIONS = ("v3", "v7", "v11", "v13", "v15")
# The first special tokens of a file that lists none, which it may up to v7.
_UNLISTED = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"),
    *("[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
# Two of Unicode's noncharacters. The first breaks the name of a special token, and the tokenizer removes it
# after it has looked for those. Where a text has that character itself, the second says that it is to stay.
_BREAK, _KEEP = "\ufdd0", "\ufdd1"
# A byte-level vocabulary writes each printable byte as itself, and the others in order from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_NAMES = {byte: chr(byte) for byte in _PRINTABLE}
BYTE_NAMES |= {byte: chr(0x100 + at) for at, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class _Config(msgspec.Struct):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: int
    version: str


class _Token(msgspec.Struct):
    token_bytes: bytes


class _Special(msgspec.Struct):
    rank: int
    token_str: str


class Efforts(msgspec.Struct):
    values: list[str]
    default: str | None = None


class _Settings(msgspec.Struct):
    reasoning_effort: Efforts | None = None


class _File(msgspec.Struct):
    config: _Config
    vocab: list[_Token]
    special_tokens: list[_Special] | None = None
    model_settings_builder: _Settings | None = None


class Tekken:
    """The content of a tekken.json. A file that cannot be used raises a `ValueError`."""

    def __init__(self, path: Path) -> None:
        try:
            file = msgspec.json.decode(path.read_bytes().removeprefix(codecs.BOM_UTF8), type=_File)
        except msgspec.DecodeError as error:
            raise ValueError(f"{path.name} is invalid: {error}") from error
        config = file.config
        if config.version not in _VERSIONS:
            raise ValueError(
                f"{path.name} has the version {config.version:.20}, not one of {', '.join(_VERSIONS)}. "
                "Use a release of the model that has a tokenizer.json."
            )
        self.version = int(config.version[1:])
        if file.special_tokens is None and self.version > 7:
            raise ValueError(f"{path.name} lacks the special_tokens that {config.version} must list")
        listed = sorted(file.special_tokens or (), key=lambda each: each.rank)
        self._named = [each.token_str for each in listed] or list(_UNLISTED)
        count, ordinary = (
            config.default_num_special_tokens,
            config.default_vocab_size - config.default_num_special_tokens,
        )
        if len(self._named) > count or count > 2**16 or not 256 <= ordinary <= len(file.vocab):
            raise ValueError(f"the sizes in the config of {path.name} do not fit its tokens")
        # The special tokens, by their ids. The ordinary ones follow them.
        self.special = [*self._named, *(f"<SPECIAL_{at}>" for at in range(len(self._named), count))]
        self.efforts = file.model_settings_builder.reasoning_effort if file.model_settings_builder else None
        self._pattern, self._ordinary = config.pattern, file.vocab[:ordinary]

    def backend(self) -> tokenizers.Tokenizer:
        """Any two tokens merge if they spell a third, and the merge that makes the lowest id comes first."""
        names = [each.token_bytes.decode("latin-1").translate(BYTE_NAMES) for each in self._ordinary]
        known = set(names)
        merges = [
            (name[:at], name[at:])
            for name in names
            for at in range(1, len(name))
            if name[:at] in known and name[at:] in known
        ]
        ids = {name: token for token, name in enumerate([*self.special, *names])}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, ignore_merges=True))
        backend.normalizer = normalizers.Sequence(
            [
                normalizers.Replace(tokenizers.Regex(f"{_BREAK}(?!{_KEEP})"), ""),
                normalizers.Replace(_BREAK + _KEEP, _BREAK),
            ]
        )
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(tokenizers.Regex(self._pattern), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", ids["<s>"])])
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(self.special)
        return backend

    def literal(self, text: str) -> str:
        """The text in a form in which `backend` finds no special token, even where it spells one."""
        return self._spelled.sub(
            lambda name: name[0][0] + _BREAK + name[0][1:], text.replace(_BREAK, _BREAK + _KEEP)
        )

    @cached_property
    def _spelled(self) -> re.Pattern[str]:
        named = (re.escape(name) for name in self._named if not re.fullmatch(r"<SPECIAL_\d+>", name))
        return re.compile("|".join([r"<SPECIAL_\d{1,5}>", *named]))
