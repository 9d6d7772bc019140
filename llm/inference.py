"""`llm.load`, and the model that it returns."""

import dataclasses
import os
import random
from collections.abc import Sequence

import jax
import numpy as np

from llm import hardware
from llm.checkpoint.series import find_checkpoint
from llm.config import Config, Count, Seed
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.generate.decode import Rules, decode
from llm.generate.sampling import Sampling
from llm.model.config import Execution, ModelConfig
from llm.model.transformer import Transformer, layout_of
from llm.model.weights import Params, Weight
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

    @property
    def config(self) -> ModelConfig:
        return self.transformer.config

    def logits(self, ids: Sequence[Sequence[int]]) -> np.ndarray:
        """Float32 [batch, length, vocabulary]. Shorter rows are filled up with zeros."""
        rows = [self._checked(row) for row in ids]
        if not any(rows):
            raise UserError("logits needs at least one token, as in [[1, 2, 3]]")
        tokens = Tokens.padded(rows, max(map(len, rows)))
        return np.asarray(_logits(self.transformer, self.params, tokens))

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
        seed = random.SystemRandom().randrange(2**31) if seed is None else seed
        limit = _Request.parse({"max_new_tokens": max_new_tokens, "seed": seed}).max_new_tokens
        rows = [self._prompt(each) for each in ([prompts] if isinstance(prompts, str) else prompts)]
        allowed, stops = np.zeros((2, self.config.vocab_size), bool)
        allowed[self.tokenizer.ids] = True
        stops[self._stop_ids([stop] if isinstance(stop, str) else stop)] = True
        results = Generations()
        results.seed = seed
        for start in range(0, len(rows), MAX_ROWS):
            group = rows[start : start + MAX_ROWS]
            self._check_cache_fits(len(group), max(map(len, group)) + limit)
            rules = Rules(allowed, stops, _row_keys(seed, start + np.arange(len(group))))
            outputs, seconds = decode(self.transformer, self.params, group, limit, sampling, rules)
            results.decode_seconds += seconds
            for prompt, ids in zip(group, outputs, strict=True):
                stopped = bool(stops[ids[-1]])
                text = self._continuation(prompt, ids[:-1] if stopped else ids)
                results.append(Generation(text, ids, stopped))
        return results

    def _prompt(self, prompt: str | Sequence[int]) -> list[int]:
        if isinstance(prompt, str):
            try:
                prompt.encode()
            except UnicodeEncodeError:
                raise UserError(f"the prompt {prompt!r:.60} is not UTF-8 text") from None
            # The suffix would mark the end of the text that is to be continued.
            prompt = self.tokenizer.prefix + self.tokenizer.encode_plain([prompt])[0]
        if not len(prompt):
            raise UserError("a prompt is empty, and the tokenizer adds no start token")
        return self._checked(prompt)

    def _checked(self, ids: Sequence[int]) -> list[int]:
        array, size = np.asarray(ids), self.config.vocab_size
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise UserError(f"expected a list of token ids, not {ids!r:.60}")
        if len(wrong := array[(array < 0) | (array >= size)]):
            raise UserError(f"token id {wrong[0]} is outside the model's vocabulary of {size}")
        return array.tolist()

    def _stop_ids(self, stop: Sequence[str | int]) -> list[int]:
        ids = [] if self.tokenizer.eos_id is None else [self.tokenizer.eos_id]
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
        cache = jax.eval_shape(lambda: self.transformer.empty_cache(rows, 1))
        size = length * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache.layers))
        if size > hardware.memory_bytes():
            raise UserError(
                f"a cache for {rows} x {length:,} tokens takes {size / 2**30:,.0f} GiB, more than "
                "there is; lower max_new_tokens"
            )


def load(source: str | os.PathLike[str], dtype: str = "auto") -> Model:
    """The model in a checkpoint folder, or in a run folder's latest checkpoint."""
    checkpoint = find_checkpoint(source)
    if dtype == "auto":  # a CPU multiplies one row by bfloat16 weights slowly
        dtype = "bfloat16" if hardware.has_bfloat16() and not hardware.on_cpu() else "float32"
    model = Transformer(checkpoint.manifest.model, Execution.parse({"dtype": dtype}))
    sharding = jax.sharding.make_single_device_sharding(hardware.devices()[0])

    def like(weight: Weight) -> jax.ShapeDtypeStruct:
        stored = "float32" if weight.kind == "scale" else dtype
        return jax.ShapeDtypeStruct(weight.shape, stored, sharding=sharding)

    params = checkpoint.load("params", jax.tree.map(like, layout_of(model.config)))
    return Model(model, params, checkpoint.tokenizer())


@jax.jit(static_argnums=0)
def _logits(model: Transformer, params: Params, tokens: Tokens) -> jax.Array:
    return model.logits(params, model.hidden(params, tokens)) * tokens.segments[..., None]


@jax.jit
def _row_keys(seed: int, rows: np.ndarray) -> jax.Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), rows)
