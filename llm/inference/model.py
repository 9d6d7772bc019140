"""The model that `llm.load` returns."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

from llm import hardware
from llm.data.chat import Messages, Template
from llm.data.tokenizer import Tokenizer, utf8
from llm.data.turns import Speller
from llm.errors import UserError
from llm.inference.arrangement import as_declared
from llm.inference.conversation import Conversation
from llm.inference.generation import Generations, Job, Request
from llm.inference.reading import Wanted, each_text, read
from llm.model.config import ModelConfig
from llm.model.inside import Inside, induction_scores, look_inside
from llm.model.quantization import kind_of
from llm.model.rescaling import Wish, rescaled
from llm.model.transformer import Program, Transformer, layout_of
from llm.model.weights import Params
from llm.sharding import gathered, in_turn
from llm.tokens import Tokens, bucket, truncated

type Prompt = str | Sequence[int] | Messages


@dataclasses.dataclass(frozen=True)
class Model:
    transformer: Transformer
    weights: Params = dataclasses.field(repr=False)
    """The parameters as they lie in memory."""
    tokenizer: Tokenizer
    mesh: Mesh | None = None
    """None on one device. With several processes, all make the same calls and get all results."""

    @property
    def config(self) -> ModelConfig:
        """The architecture, with the keys of a run file's `model`."""
        return self.transformer.config

    @property
    def params(self) -> Params:
        """The parameters, named and shaped as in a checkpoint."""
        return as_declared(self.weights, layout_of(self.config))

    @property
    def in_force(self) -> dict[str, Any]:
        """What every result states."""
        position = self.config.position
        return {
            "trained_length": self.config.max_length,
            "rope": position.model_dump(mode="json") if position.type == "rope" else None,
            "dtype": self.transformer.execution.dtype,
            "quantization": kind_of(self.weights),
            "cache_quantization": self.transformer.execution.cache,
        }

    @functools.cached_property
    def program(self) -> Program:
        return Program.of(self.transformer, self.weights)

    def rescaled(
        self, rope: Wish | None, factor: float | None = None, original_length: int | None = None
    ) -> Self:
        """The same weights under another RoPE scaling. Nothing is copied or compiled again."""
        config = rescaled(self.config, rope, factor, original_length)
        return dataclasses.replace(self, transformer=self.transformer.clone(config=config))

    def logits(
        self, ids: Sequence[Sequence[int]], decoder_ids: Sequence[Sequence[int]] | None = None
    ) -> np.ndarray:
        """Float32 [batch, length, vocabulary]. Shorter rows are filled up with zeros."""
        self._require(self.config.head != "none", "logits need a head; use embed")
        if (decoder_ids is None) == (self.config.type == "encoder_decoder"):
            raise UserError("decoder_ids are needed by encoder-decoders, and by no other model")
        sides = [
            [self.checked(row) for row in side] for side in (ids, decoder_ids) if side is not None
        ]
        if not all(map(any, sides)) or len(sides[0]) != len(sides[-1]):
            raise UserError(
                "logits needs rows of token ids, as in [[1, 2, 3]], as many on each side"
            )
        *source, tokens = (_padded(self.config, side) for side in sides)
        with jax.set_mesh(self.mesh):
            logits = read("logits", self.program, tokens, source[0] if source else None)
        return np.asarray(logits)[:, : max(map(len, sides[-1]))]

    def fill_mask(self, text: str, top_k: int = 5) -> list[dict[str, float]]:
        """For each mask token in `text`, the likeliest tokens with their probabilities."""
        mask = self.tokenizer.mask_token
        fills = self.config.type == "encoder" and self.config.head.endswith("tokens")
        self._require(fills, "fill_mask needs an encoder that predicts tokens")
        if not mask or mask not in text:
            raise UserError(f"the text must hold the tokenizer's mask token ({mask})")
        # The hidden token brings its own leading space.
        ids = self._prompt(re.sub(f" ?{re.escape(mask)}", mask, text))
        logits = self.logits([ids])[0, np.equal(ids, self.tokenizer.id_of(mask))]
        known = self.known_ids
        return [
            {
                self.tokenizer.token_of(int(n)): float(row[n])
                for n in known[np.argsort(-row[known])[:top_k]]
            }
            for row in _softmax(logits)
        ]

    def embed(
        self, texts: str | Sequence[str], pooling: str = "mean", truncate: bool = False
    ) -> np.ndarray:
        """[texts, width]: the `mean` of an encoder's last states, or its `first` token's."""
        self._require(self.config.type == "encoder", "embed needs an encoder")
        if pooling not in ("mean", "first"):
            raise UserError(f"pooling is mean or first, not {pooling!r}")
        places = slice(None if pooling == "mean" else 1)
        return self._pooled(self._rows(texts, truncate), "states", places, self.config.width)

    def classify(
        self, texts: str | Sequence[str], truncate: bool = False
    ) -> list[dict[str, float]]:
        """For each text, the labels with their probabilities, likeliest first."""
        self._require(self.config.head == "classes", "classify needs a model trained to classify")
        logits = self._pooled(self._rows(texts, truncate), "logits", slice(1), self.config.outputs)
        pairs = (zip(self.config.labels, row, strict=True) for row in _softmax(logits).tolist())
        return [dict(sorted(each, key=lambda pair: -pair[1])) for each in pairs]

    def score(self, conversations: str | Sequence[str | Messages]) -> np.ndarray:
        """A reward model's score of each list of messages, or of each whole text."""
        self._require(self.config.head == "score", "score needs a reward model")
        if isinstance(conversations, str) or any(isinstance(x, Mapping) for x in conversations):
            conversations = [conversations]  # type: ignore[list-item]
        rows = [self.checked(self._scored(each)) for each in conversations]
        return self._pooled(rows, "logits", slice(-1, None), 1)[:, 0].astype(float)

    def _scored(self, conversation: str | Messages) -> list[int]:
        if isinstance(conversation, str):
            turns = [
                {"role": "user", "content": ""},
                {"role": "assistant", "content": conversation},
            ]
            return Speller(self.tokenizer, plain=True).reply(turns).ids
        return self._speller.reply(conversation).ids

    @functools.cached_property
    def _speller(self) -> Speller:
        return Speller(self.tokenizer)

    @functools.cached_property
    def _template(self) -> Template:
        return Template(self.tokenizer)

    def inside(self, text: Prompt, target: Prompt | None = None, attention: bool = True) -> Inside:
        """An encoder-decoder reads `target` too, which is by default its own greedy answer."""
        rows = [self._prompt(text)]
        if self.config.encoder_layers:
            if target is None:
                target = self.generate(rows, temperature=0, max_new_tokens=32)[0].token_ids[:-1]
            elif isinstance(target, str):
                target = self.tokenizer.encode_plain([utf8(target)])[0]
            rows.append([self.config.start_id, *self.checked(target)])  # type: ignore[arg-type]
        self._require(target is None or len(rows) == 2, "only an encoder-decoder reads a target")
        return look_inside(self.transformer, self._on_one_device, rows, attention)

    def induction_scores(self, period: int = 50, samples: int = 4, seed: int = 0) -> np.ndarray:
        """[layers, heads]: on random tokens twice over, each head's attention to what came next."""
        self._require(self.config.type == "decoder", "induction heads are a decoder's")
        if min(period, samples) < 1:
            raise UserError("an induction score needs a period and samples of 1 or more")
        if self.config.max_length:
            period = min(period, (self.config.max_length - 1) // 2)
        random = np.random.default_rng(seed)
        plain = np.setdiff1d(self.known_ids, [*self.tokenizer.frame, *self.tokenizer.stop_ids])
        start, period = self.tokenizer.prefix or self.tokenizer.ending, min(period, len(plain))
        texts = (start + 2 * random.choice(plain, period, False).tolist() for _ in range(samples))
        maps = (self.inside(text).attention["decoder"] for text in texts)
        return np.mean([induction_scores(each, period) for each in maps], axis=0)

    @functools.cached_property
    def _on_one_device(self) -> Params:
        if not self.mesh:
            return self.weights
        if sum(x.nbytes for x in jax.tree.leaves(self.weights)) > hardware.memory_bytes() / 2:
            raise UserError("looking inside takes one device, which has no room; use bfloat16")
        with jax.set_mesh(self.mesh):
            return in_turn(lambda x: gathered(x).addressable_data(0), self.weights)

    def generate(self, prompts: str | Sequence[Prompt], **options: Any) -> Generations:
        """Continue texts, lists of ids or lists of messages, and give a result for each."""
        return self.start([prompts] if isinstance(prompts, str) else prompts, options).finish()

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """The new text as it comes, in whole characters."""
        return self.start([prompt], options).stream()

    def chat(self, system: str | None = None, **options: Any) -> Conversation:
        """A conversation that keeps its cache between turns."""
        return Conversation(self, system, options)

    def start(self, prompts: Sequence[Prompt], options: dict[str, Any], **more: Any) -> Job:
        self._require(self.config.type != "encoder", "an encoder cannot generate; use fill_mask")
        self._require(self.config.head != "score", "a reward model cannot generate; use score")
        request = Request.over_defaults(self.tokenizer, options)
        return Job(self, [self._prompt(each, request.chat) for each in prompts], request, **more)

    @functools.cached_property
    def known_ids(self) -> np.ndarray:
        """The ids that both the model and the tokenizer have."""
        ids = np.asarray(self.tokenizer.ids)
        return ids[ids < self.config.vocab_size]

    def _require(self, condition: bool, message: str) -> None:
        if not condition:
            raise UserError(
                f"{message} (this is a {self.config.type} with head {self.config.head})"
            )

    def _rows(self, texts: str | Sequence[str], truncate: bool) -> list[list[int]]:
        most = self.config.max_length if truncate else None
        return [
            truncated(self._prompt(x), most) for x in ([texts] if isinstance(texts, str) else texts)
        ]

    def _pooled(
        self, rows: list[list[int]], wanted: Wanted, places: slice, size: int
    ) -> np.ndarray:
        """[rows, size]: each row's mean over those of its places."""
        self.config.check_length(max(map(len, rows), default=0))
        pooled = np.zeros((len(rows), size), np.float32)
        with jax.set_mesh(self.mesh):
            for number, values in each_text(self.program, rows, wanted):
                pooled[number] = values[places].mean(0)
        return pooled

    def _prompt(self, prompt: Any, as_chat: bool = False) -> list[int]:
        if as_chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, str):
            # A decoder's prompt is to be continued, so nothing marks its end.
            ending = [] if self.config.type == "decoder" else self.tokenizer.ending
            prompt = self.tokenizer.prefix + self.tokenizer.encode_plain([utf8(prompt)])[0] + ending
        elif isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            prompt = self.tokenizer.encode_marked(utf8(self._template.render(prompt)))
        if not (ids := self.checked(prompt)):
            raise UserError("a prompt is empty, and the tokenizer adds no start token")
        return ids

    def checked(self, ids: Sequence[int]) -> list[int]:
        nested = isinstance(ids, list) and any(isinstance(each, list) for each in ids)
        array, size = np.asarray(None if nested else ids), self.config.vocab_size
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise UserError(f"expected a list of token ids, not {ids!r:.60}")
        if len(wrong := array[(array < 0) | (array >= size)]):
            raise UserError(f"token id {wrong[0]} is outside the model's vocabulary of {size}")
        return array.tolist()


def _padded(config: ModelConfig, rows: Sequence[Sequence[int]]) -> Tokens:
    config.check_length(longest := max(map(len, rows)))
    return Tokens.padded(rows, bucket(longest, 16))


def _softmax(logits: np.ndarray) -> np.ndarray:
    return np.asarray(jax.nn.softmax(logits))
