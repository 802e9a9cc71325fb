"""Tells whether a checkpoint generates, embeds or reranks, and fits a pooling model's spec to its files.

sentence-transformers' files decide where there are any (`modules.py`). Otherwise the config does.
"""

import re
from dataclasses import dataclass
from typing import Any, Literal

import tokenizers
from msgspec.structs import replace

from hotseat_engine.checkpoint.files import read_json
from hotseat_engine.checkpoint.pooling.modules import LogitScore, Modules, function_of, modules_of
from hotseat_engine.checkpoint.pooling.text_settings import TextSettings
from hotseat_engine.checkpoint.pretrained import template_in
from hotseat_engine.checkpoint.sources.interface import Headers, Source
from hotseat_engine.checkpoint.tensors import as_stored
from hotseat_engine.errors import Unservable
from hotseat_engine.models.families.bert import ENCODERS
from hotseat_engine.models.heads.spec import LayerNorm, Normalize, Pooler, Projection, TokenLogits
from hotseat_engine.models.mixers.attention.spec import Attention
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.stack.spec import Gemma4

# As first published, this model's files are those of a chat model. Only its name tells the two apart.
_QWEN3_RERANKER = re.compile("qwen3[-_]reranker[^/]*(/snapshots/[^/]+)?$", re.IGNORECASE)
# The text that it was trained on. Any other wording gives other scores.
_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN3_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    f"<Instruct>: {{{{ messages[0].content if messages[2] else '{_QWEN3_INSTRUCTION}' }}}}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)
_CHAT_ADVICE = "If it is a chat model, pass --runner generate."
_PAIR_ROLES = (re.compile(r"""["']query["']"""), re.compile(r"""["']document["']"""))
_OTHER_TASKS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")
# The heads of a decoder that a pooling model leaves unread, unless it scores with them.
_DECODER_HEADS = r"(language_model\.)?lm_head\..*|score\..*"


@dataclass(frozen=True)
class Pooling:
    """What a pooling model's small files say. `fitted` adds what its weights' headers show."""

    source: Source
    config: dict[str, Any]
    modules: Modules
    # Set if it scores by the logits of tokens.
    logit_score: LogitScore | None = None
    # Set if the engine knows its template, and its files do not.
    template: str | None = None

    @property
    def classifies(self) -> bool:
        """True if it scores with the head of a sequence classifier."""
        staged = self.logit_score or self.modules.modes
        return not staged and _is_a(self.config, "ForSequenceClassification")

    @property
    def reranks(self) -> bool:
        return bool(self.logit_score) or self.classifies or self.modules.model.model_type == "CrossEncoder"

    @property
    def bidirectional(self) -> bool:
        """True for a decoder that was trained to attend in both directions, such as EmbeddingGemma."""
        return self.config.get("use_bidirectional_attention") is True or self.config.get("is_causal") is False

    def fitted(self, spec: ModelSpec, found: Headers) -> ModelSpec:
        """Returns a family's spec with this checkpoint's names and its head."""
        self._check_layers(spec)
        spec = _named_as_stored(spec, found)
        pooler = replace(self._pooler(spec, found), bidirectional=self.bidirectional)
        self._check_widths(pooler, spec.hidden_size)
        if self.reranks:
            pooler = replace(pooler, activation=self._activation())
        return replace(spec, pooler=pooler)

    def text_settings(self, spec: ModelSpec) -> TextSettings:
        model, transformer = self.modules.model, self.modules.transformer
        prompts = {name: prompt or "" for name, prompt in (model.prompts or {}).items()}
        message = (transformer.modality_config or {}).get("message")
        templated = bool(self.template) or message is not None
        if self.reranks and not (templated or transformer.modality_config or spec.encoder):
            templated = _renders_pairs(self.source)
        return TextSettings(
            max_length=min(transformer.max_seq_length or self._tokenizer_length(), spec.max_positions),
            prompts=prompts,
            default_prompt=prompts.get(model.default_prompt_name or "", ""),
            include_prompt=self.modules.include_prompt,
            lowercase=bool(transformer.do_lower_case),
            templated=templated,
            template=self.template,
            template_variables=transformer.processing_kwargs.get("chat_template", {}),
            structured=(message or {}).get("format") == "structured",
            dimensions=model.truncate_dim,
        )

    def _pooler(self, spec: ModelSpec, found: Headers) -> Pooler:
        if score := self.logit_score:
            tokens = [token for token in (score.true_token_id, score.false_token_id) if token is not None]
            if spec.encoder or not all(0 <= token < spec.vocab_size for token in tokens):
                raise self._invalid(f"scores by the logits of the tokens {tokens}, and has no such logits")
            head = spec.naming.embedding if spec.tied_embeddings else spec.naming.head
            shape = (spec.vocab_size, spec.hidden_size)
            logits = TokenLogits(head, shape, score.true_token_id, score.false_token_id)
            return Pooler(task="rerank", modes=("lasttoken",), stages=(logits,))
        if self.classifies:
            last = Projection("score", spec.hidden_size, 1, bias=False)
            pooler = spec.pooler or Pooler(task="rerank", modes=("lasttoken",), stages=(last,))
            self._check_labels(pooler, found)
            return pooler
        if modes := self.modules.modes:
            return Pooler(task="rerank" if self.reranks else "embed", modes=modes, stages=self.modules.stages)
        # These are sentence-transformers' default for an encoder, and vLLM's for a decoder.
        if spec.encoder:
            return Pooler(task="embed", modes=("mean",))
        return Pooler(task="embed", modes=("lasttoken",), stages=(Normalize(),))

    def _activation(self) -> Literal["identity", "sigmoid", "tanh"]:
        nested = self.config.get("sentence_transformers")
        named = (
            self.modules.model.activation_fn
            or (nested.get("activation_fn") if isinstance(nested, dict) else None)
            or self.config.get("sbert_ce_default_activation_function")
        )
        match function_of(self.source, str(named or "Sigmoid")):
            case "identity" | "sigmoid" | "tanh" as function:
                return function
        raise Unservable(
            "UnsupportedArchitecture",
            f"model {self.source.name} scores through {named}. Supported: Identity, Sigmoid and Tanh.",
        )

    def _tokenizer_length(self) -> int:
        file = "tokenizer_config.json"
        stated = read_json(self.source, file).get("model_max_length") if file in self.source.files else None
        return int(stated) if isinstance(stated, int | float) and 1 <= stated < 2**31 else 2**31

    def _check_layers(self, spec: ModelSpec) -> None:
        for layer in spec.layers:
            mixer = layer.mixer
            plain = isinstance(mixer, Attention) and not (mixer.gated or mixer.query_growth)
            if not plain or spec.rope_switch or isinstance(layer, Gemma4):
                raise Unservable(
                    "UnsupportedArchitecture",
                    f"model {self.source.name} cannot embed or rerank: that takes a decoder of plain "
                    f"attention layers like Qwen3's, and it is a {self.config.get('model_type')}.",
                )

    def _check_labels(self, pooler: Pooler, found: Headers) -> None:
        last = pooler.stages[-1]
        assert isinstance(last, Projection)
        if (header := found.get(f"{last.module}.weight")) and header.shape[:1] > (1,):
            raise Unservable(
                "UnsupportedArchitecture",
                f"model {self.source.name} is a classifier with {header.shape[0]} labels. Only one with "
                "a single label can be served, as a reranker.",
            )

    def _check_widths(self, pooler: Pooler, hidden_size: int) -> None:
        for index, stage in enumerate(pooler.stages):
            given = replace(pooler, stages=pooler.stages[:index]).width(hidden_size)
            if isinstance(stage, Projection | LayerNorm) and stage.inputs != given:
                raise self._invalid(f"gives {given} numbers to {stage.module}, which takes {stage.inputs}")
        if self.reranks and (pooler.task, pooler.width(hidden_size)) != ("rerank", 1):
            raise self._invalid("is a CrossEncoder, and has no head that gives one score")

    def _invalid(self, what: str) -> Unservable:
        return Unservable("InvalidModel", f"model {self.source.name} {what}")


def pooling_of(source: Source, config: dict[str, Any], runner: str) -> Pooling | None:
    """None if the model is to generate. `runner` is vLLM's flag: auto, generate or pooling."""
    kind = config.get("model_type")
    if runner == "generate":
        if str(kind) in ENCODERS:
            raise Unservable(
                "InvalidArguments",
                f"--runner is generate, and model {source.name} is a {kind} encoder, which can only embed or "
                "rerank. Leave --runner out.",
            )
        return None
    try:
        modules = modules_of(source)
    except Unservable as error:
        if runner == "pooling" or error.problem.transient or not _is_a(config, "ForCausalLM"):
            raise
        raise Unservable(error.problem.reason, f"{str(error).rstrip('.')}. {_CHAT_ADVICE}") from error
    if modules.logit_score or modules.modes:
        return Pooling(source, config, modules, modules.logit_score)
    # vLLM's users name the two tokens in --hf-overrides.
    from_tokens = config.get("is_original_qwen3_reranker") or config.get("method") == "from_2_way_softmax"
    if from_tokens and (words := config.get("classifier_from_token")):
        return Pooling(source, config, modules, _logit_score(source, words))
    if _is_a(config, "ForSequenceClassification"):
        return Pooling(source, config, modules)
    if runner == "auto" and _is_a(config, *_OTHER_TASKS):
        raise Unservable(
            "UnsupportedArchitecture",
            f"model {source.name} is a {config['architectures'][0]}, and the engine generates, embeds and "
            "reranks. To embed with its layers all the same, pass --runner pooling.",
        )
    if kind == "qwen3" and _QWEN3_RERANKER.search(source.name):
        template = None if _renders_pairs(source) else _QWEN3_TEMPLATE
        return Pooling(source, config, modules, _logit_score(source, ["no", "yes"]), template)
    return Pooling(source, config, modules) if runner == "pooling" or str(kind) in ENCODERS else None


def _named_as_stored(spec: ModelSpec, found: Headers) -> ModelSpec:
    """A model that was saved without its head has no prefix, so the embedding's name has to show it."""
    ending = spec.naming.embedding.removeprefix(spec.naming.prefix)
    stored = min((name for name in found if name.endswith(ending)), key=len, default=spec.naming.embedding)
    naming = replace(spec.naming, prefix=stored.removesuffix(ending), embedding=stored)
    if not (encoder := spec.encoder):
        naming = replace(naming, unread=(*naming.unread, _DECODER_HEADS))
        return as_stored(replace(spec, naming=naming), found)
    if f"{naming.prefix}{encoder.names.embedding_norm}.gamma" in found:
        encoder = replace(encoder, names=replace(encoder.names, norm_tensors=("gamma", "beta")))
    return replace(spec, naming=naming, encoder=encoder)


def _is_a(config: dict[str, Any], *endings: str) -> bool:
    classes = config.get("architectures")
    return isinstance(classes, list) and bool(classes) and str(classes[0]).endswith(endings)


def _logit_score(source: Source, words: Any) -> LogitScore:
    """`words` is the token for no, and then that for yes."""
    tokens = []
    if "tokenizer.json" in source.files and isinstance(words, list):
        path = source.path("tokenizer.json")
        try:
            tokens = list(map(tokenizers.Tokenizer.from_file(str(path)).token_to_id, map(str, words)))
        except Exception as error:
            raise Unservable("InvalidModel", f"cannot load {path}: {error}"[:800]) from error
    no, yes = tokens if len(tokens) == 2 else (None, None)
    if no is None or yes is None:
        raise Unservable(
            "InvalidModel",
            f"model {source.name} reranks by the logits of {words!r:.80}, which are not two tokens of its "
            f"tokenizer.json. {_CHAT_ADVICE}",
        )
    return LogitScore(yes, no)


def _renders_pairs(source: Source) -> bool:
    """Whether the model's chat template has places for a query and a document."""
    paths = [
        source.path(file) for file in ("chat_template.jinja", "tokenizer_config.json") if file in source.files
    ]
    try:
        template = template_in(paths[0].parent) if paths else None
    except ValueError as error:
        raise Unservable(
            "InvalidModel", f"cannot read the chat template of {source.name}: {error}"
        ) from error
    return all(role.search(template or "") for role in _PAIR_ROLES)
