"""`llm.load`, and the model that it returns."""

import dataclasses
import math
import os
import random
import re
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from scipy.special import softmax

from llm import hardware
from llm.checkpoint.sources import open_source
from llm.cluster import hosts
from llm.config import Config, Count, Seed
from llm.data.pairs import truncated
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.generate.decode import Rules, decode, padded
from llm.generate.sampling import Sampling
from llm.model.config import Execution, ModelConfig
from llm.model.cost import cache_bytes, parameter_count
from llm.model.rescaling import rescaled
from llm.model.transformer import Transformer, layout_of
from llm.model.weights import Params, Weight
from llm.sharding import WEIGHT_RULES, MeshConfig, build_mesh, gathered
from llm.tokens import Tokens

MAX_ROWS = 32  # prompts decoded at once


class _Request(Config):
    max_new_tokens: Count
    seed: Seed


@dataclasses.dataclass(frozen=True)
class Generation:
    text: str
    """The new text, without the stop token."""
    token_ids: list[int]
    """The new ids, with the stop token if one came."""
    stopped: bool
    """False if the token limit ended it."""


class Generations(list[Generation]):
    """One result for each prompt."""

    seed: int
    decode_seconds: float = 0.0
    """Without loading, compilation and prefill."""

    @property
    def decode_tokens_per_second(self) -> float:
        return sum(len(each.token_ids) for each in self) / self.decode_seconds if self else 0.0


@dataclasses.dataclass(frozen=True)
class Model:
    transformer: Transformer
    params: Params = dataclasses.field(repr=False)
    tokenizer: Tokenizer
    mesh: Mesh | None = None
    """None on one device. With several processes, all make the same calls and get all results."""

    @property
    def config(self) -> ModelConfig:
        return self.transformer.config

    def logits(
        self, ids: Sequence[Sequence[int]], decoder_ids: Sequence[Sequence[int]] | None = None
    ) -> np.ndarray:
        """Float32 [batch, length, vocabulary]. Shorter rows are filled up with zeros."""
        self._require(self.config.head != "none", "logits need a head; use embed")
        if (decoder_ids is None) == (self.config.type == "encoder_decoder"):
            raise UserError("decoder_ids are needed by encoder-decoders, and by no other model")
        sides = [
            [self._checked(row) for row in side] for side in (ids, decoder_ids) if side is not None
        ]
        if not all(map(any, sides)) or len(sides[0]) != len(sides[-1]):
            raise UserError(
                "logits needs rows of token ids, as in [[1, 2, 3]], as many on each side"
            )
        *source, tokens = (padded(self.transformer, side) for side in sides)
        with jax.set_mesh(self.mesh):
            logits = _logits(self.transformer, self.params, tokens, *source)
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
        known = self._known_ids
        return [
            {
                self.tokenizer.token_of(int(n)): float(row[n])
                for n in known[np.argsort(-row[known])[:top_k]]
            }
            for row in softmax(logits, -1)
        ]

    def embed(
        self, texts: str | Sequence[str], pooling: str = "mean", truncate: bool = False
    ) -> np.ndarray:
        """[texts, width]: the `mean` of an encoder's last states, or its `first` token's."""
        self._require(self.config.type == "encoder", "embed needs an encoder")
        if pooling not in ("mean", "first"):
            raise UserError(f"pooling is mean or first, not {pooling!r}")
        return self._pooled(texts, pooling, truncate).reshape(-1, self.config.width)

    def classify(
        self, texts: str | Sequence[str], truncate: bool = False
    ) -> list[dict[str, float]]:
        """For each text, the labels with their probabilities, likeliest first."""
        self._require(self.config.head == "classes", "classify needs a model trained to classify")
        rows = [softmax(row).tolist() for row in self._pooled(texts, "classes", truncate)]
        pairs = (zip(self.config.labels, row, strict=True) for row in rows)
        return [dict(sorted(each, key=lambda pair: -pair[1])) for each in pairs]

    def generate(
        self,
        prompts: str | Sequence[str | Sequence[int]],
        *,
        max_new_tokens: int = 100,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        stop: Sequence[str | int] = (),
        seed: int | None = None,
    ) -> Generations:
        """Continue texts or lists of ids. `stop` adds tokens to the tokenizer's end token."""
        sampling = Sampling.parse({"temperature": temperature, "top_k": top_k, "top_p": top_p})
        if seed is None:
            seed = hosts.from_first(lambda: random.SystemRandom().randrange(2**31))
        limit = _Request.parse({"max_new_tokens": max_new_tokens, "seed": seed}).max_new_tokens
        self._require(self.config.type != "encoder", "an encoder cannot generate; use fill_mask")
        allowed, stops = np.zeros((2, self.config.vocab_size), bool)
        allowed[self._known_ids] = True
        stops[self._stop_ids([stop] if isinstance(stop, str) else stop)] = True
        results = Generations()
        results.seed = seed
        for group in self._groups(prompts):
            self._check_cache_fits(len(group), max(map(len, group)) + limit)
            with jax.set_mesh(self.mesh):
                rules = Rules(allowed, stops, _row_keys(seed, len(results) + np.arange(len(group))))
                outputs, seconds = decode(
                    self.transformer, self.params, group, limit, sampling, rules
                )
            results.decode_seconds += seconds
            for prompt, ids in zip(group, outputs, strict=True):
                stopped = bool(stops[ids[-1]])
                context = prompt if self.config.type == "decoder" else []
                text = self._continuation(context, ids[:-1] if stopped else ids)
                results.append(Generation(text, ids, stopped))
        return results

    @property
    def _known_ids(self) -> np.ndarray:
        """The ids that both the model and the tokenizer have."""
        ids = np.asarray(self.tokenizer.ids)
        return ids[ids < self.config.vocab_size]

    def _require(self, condition: bool, message: str) -> None:
        if not condition:
            raise UserError(
                f"{message} (this is a {self.config.type} with head {self.config.head})"
            )

    def _groups(self, prompts: str | Sequence[str | Sequence[int]]) -> Iterator[list[list[int]]]:
        rows = [self._prompt(each) for each in ([prompts] if isinstance(prompts, str) else prompts)]
        return (rows[start : start + MAX_ROWS] for start in range(0, len(rows), MAX_ROWS))

    def _pooled(self, texts: str | Sequence[str], kind: str, truncate: bool) -> np.ndarray:
        most = self.config.max_length if truncate else None
        groups = ([truncated(ids, most) for ids in group] for group in self._groups(texts))
        batches = (padded(self.transformer, group) for group in groups)
        results = (np.asarray(_pool(self.transformer, kind, self.params, b)) for b in batches)
        with jax.set_mesh(self.mesh):
            return np.array([row for result in results for row in result], np.float32)

    def _prompt(self, prompt: str | Sequence[int]) -> list[int]:
        if isinstance(prompt, str):
            try:
                prompt.encode()
            except UnicodeEncodeError:
                raise UserError(f"the prompt {prompt!r:.60} is not UTF-8 text") from None
            # A decoder's prompt is to be continued, so nothing marks its end.
            ending = [] if self.config.type == "decoder" else self.tokenizer.ending
            prompt = self.tokenizer.prefix + self.tokenizer.encode_plain([prompt])[0] + ending
        if not (ids := self._checked(prompt)):
            raise UserError("a prompt is empty, and the tokenizer adds no start token")
        return ids

    def _checked(self, ids: Sequence[int]) -> list[int]:
        array, size = np.asarray(ids), self.config.vocab_size
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise UserError(f"expected a list of token ids, not {ids!r:.60}")
        if len(wrong := array[(array < 0) | (array >= size)]):
            raise UserError(f"token id {wrong[0]} is outside the model's vocabulary of {size}")
        return array.tolist()

    def _stop_ids(self, stop: Sequence[str | int]) -> list[int]:
        ids = self.tokenizer.stop_ids
        for token in stop:
            if not isinstance(token, str):
                ids.append(token)
            elif (known := self.tokenizer.id_of(token)) is not None:
                ids.append(known)
            elif len(found := self.tokenizer.encode_plain([token])[0]) == 1:
                ids += found
            else:
                raise UserError(f"a stop token must be one token, but {token!r} is {len(found)}")
        return self._checked(ids)

    def _continuation(self, prompt: list[int], ids: list[int]) -> str:
        """Decoded behind the prompt, since alone a first word can lose its space."""
        before, after = self.tokenizer.decode(prompt), self.tokenizer.decode(prompt + ids)
        return after[len(os.path.commonprefix([before, after])) :]  # noqa: RUF071

    def _check_cache_fits(self, rows: int, length: int) -> None:
        size = rows * length * cache_bytes(self.config, _bytes(self.transformer))
        if size > hardware.memory_bytes() * (self.mesh.size if self.mesh else 1):
            raise UserError(
                f"a cache for {rows} x {length:,} tokens takes {size / 2**30:,.0f} GiB, more than "
                "there is; lower max_new_tokens"
            )


def load(
    source: str | os.PathLike[str],
    dtype: str = "auto",
    mesh: MeshConfig | Mapping[str, int] | None = None,
    *,
    rope: str | None = None,
    factor: float | None = None,
    original_length: int | None = None,
) -> Model:
    """From a run folder, a checkpoint, a Hugging Face folder or a Hub name."""
    hardware.start()
    checkpoint = open_source(source)
    tokenizer = checkpoint.tokenizer()
    if dtype == "auto":  # a CPU multiplies one row by bfloat16 weights slowly
        dtype = "bfloat16" if hardware.has_bfloat16() and not hardware.on_cpu() else "float32"
    config = rescaled(checkpoint.model, rope, factor, original_length)
    model = Transformer(config, Execution.parse({"dtype": dtype}))
    shape = _default_mesh(model) if mesh is None else MeshConfig.parse(mesh, "mesh")
    grid = build_mesh(shape, hardware.devices()) if shape else None

    def like(weight: Weight) -> jax.ShapeDtypeStruct:
        stored = "float32" if weight.kind == "vector" else dtype
        sharding = jax.sharding.make_single_device_sharding(hardware.devices()[0])
        if grid:
            sharding = jax.NamedSharding(grid, weight.spec(WEIGHT_RULES))
        return jax.ShapeDtypeStruct(weight.shape, stored, sharding=sharding)

    with jax.set_mesh(grid):
        params = checkpoint.params(jax.tree.map(like, layout_of(model.config)))
    return Model(model, params, tokenizer, grid)


def _default_mesh(model: Transformer) -> MeshConfig | None:
    """One device if that leaves room for a cache. Otherwise all, gathering as little as can be."""
    config, count = model.config, len(hardware.devices())
    size = parameter_count(config) * _bytes(model)
    if count == 1 or (hosts.count() == 1 and size < 0.7 * hardware.memory_bytes()):
        return None
    tensor = math.gcd(count, config.heads, config.ffn_width)
    expert = math.gcd(count // tensor, config.experts.count if config.experts else 1)
    return MeshConfig(tensor=tensor, expert=expert, fsdp=count // tensor // expert)


def _bytes(model: Transformer) -> int:
    return jnp.dtype(model.execution.dtype).itemsize


@jax.jit(static_argnums=0)
def _logits(
    model: Transformer, params: Params, tokens: Tokens, source: Tokens | None = None
) -> jax.Array:
    hidden = model.run(params, tokens, source=source).hidden
    return gathered(model.readout(params)(hidden)) * tokens.segments[..., None]


@jax.jit(static_argnums=(0, 1))
def _pool(model: Transformer, kind: str, params: Params, tokens: Tokens) -> jax.Array:
    output = model.run(params, tokens, picks=tokens.ids[:, :1] * 0)
    if kind == "classes":
        return gathered(model.readout(params)(output.hidden))[:, 0]
    states = gathered(output.states).astype("float32")
    return (
        states[:, 0] if kind == "first" else states.mean(1, where=tokens.segments[..., None] != 0)
    )


@jax.jit
def _row_keys(seed: int, rows: np.ndarray) -> jax.Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), rows)
