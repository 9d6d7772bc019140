"""One checkpoint: a folder with a manifest, a tokenizer and arrays.

Training writes its sharded state with Orbax. A conversion has only weights, which it streams into
one safetensors file. No array is handed out before it has been checked against its digest.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import pydantic

from llm.buckets import local_copy, local_file
from llm.checkpoint import adapters, digests
from llm.checkpoint.tensors import (
    Source,
    Tensor,
    module_of,
    open_safetensors,
    sharded,
    write_safetensors,
)
from llm.cluster import hosts
from llm.config import Config
from llm.data.tokenizer import COMPANIONS, FILES, Tokenizer, load_tokenizer
from llm.errors import Damaged, UserError
from llm.files import read_json_object, read_small, write_json
from llm.model.config import ModelConfig
from llm.model.lora import Adapter
from llm.model.quantization import Kind, quantized_layout
from llm.model.transformer import layout_of
from llm.model.weights import Layout, Params, flatten, unflatten

FORMAT_VERSION = 2
MANIFEST = "ropewalk.json"
_WEIGHTS = "params.safetensors"
_CAST_BYTES = 1 << 30  # of a device, for arrays that wait to be checked before they are rounded


class Manifest(Config):
    format_version: int = FORMAT_VERSION
    arrays: Literal["orbax", "safetensors"]
    model: ModelConfig
    quantization: Kind | None = None
    adapter: Adapter | None = None
    """If set, the tree `params` holds adapters, and the tree `frozen` what they adapt."""
    eos_token: str | None
    step: int = 0
    run: dict[str, Any] = pydantic.Field(default_factory=dict)
    """What training needs in order to check a resume."""
    digests: dict[str, dict[str, int | str]] = pydantic.Field(default_factory=dict)
    """Of each array of each tree, and of the tokenizer's files. Version 1 has none."""
    seal: str = ""


class Checkpoint(Source):
    def __init__(self, folder: Path) -> None:
        try:
            values = read_json_object(folder / MANIFEST)
        except UserError as error:
            raise Damaged(folder, str(error)) from None
        version = values.get("format_version")
        sealed = version == FORMAT_VERSION or "seal" in values
        if sealed and values.get("seal") != digests.seal(values):
            raise Damaged(folder, f"its {MANIFEST}, of format version {version}, has been changed")
        if version not in (1, FORMAT_VERSION):
            raise UserError(
                f"{folder} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade Ropewalk"
            )
        self.manifest = Manifest.parse(values, str(folder / MANIFEST))
        self.folder, self.model = folder, self.manifest.model
        self.quantization = self.manifest.quantization

    def tokenizer(self) -> Tokenizer:
        folder = local_copy(self.folder / "tokenizer", ["*"])
        for name, digest in self.manifest.digests.get("tokenizer", {}).items():
            known = name in FILES + COMPANIONS and (folder / name).is_file()
            if not known or digests.of_bytes(read_small(folder / name)) != digest:
                raise Damaged(self.folder, f"tokenizer/{name} is not what was saved")
        return load_tokenizer(folder, self.manifest.eos_token, self.model.vocab_size)

    def params(self, like: Params) -> Params:
        if self.manifest.adapter:
            return super().params(like)
        types = {name: np.dtype(tensor.dtype) for name, tensor in self.tensors().items()}
        wanted, found = flatten(like), dict[str, Any]()
        rounded = [
            4 * math.prod(x.sharding.shard_shape(x.shape)) * (x.dtype != types[name])
            for name, x in wanted.items()
        ]
        turns = dict(zip(wanted, np.cumsum(rounded) // _CAST_BYTES, strict=True))
        for _, names in itertools.groupby(wanted, turns.get):
            stored = self._read("params", {n: wanted[n].update(dtype=types[n]) for n in names})
            found |= {name: x.astype(wanted[name].dtype) for name, x in stored.items()}
        return unflatten(found, like)

    def restore(self, tree: str, like: Any) -> Any:
        """A part of a training state, as it was saved."""
        return unflatten(self._read(tree, flatten(like)), like)

    def tensors(self) -> dict[str, Tensor]:
        if self.manifest.arrays == "safetensors":
            stored = self._safetensors
            check = functools.cache(
                lambda name: self._check("params", {name: stored[name].read(())})
            )

            def read(name: str, index: tuple) -> np.ndarray:
                check(name)
                return stored[name].read(index)

            return {n: t._replace(read=functools.partial(read, n)) for n, t in stored.items()}
        if not (adapter := self.manifest.adapter):
            return self.trained()
        frozen = adapter.frozen_layout(self.model)
        return adapters.merged(
            adapter, frozen, self._stored("frozen", frozen, adapter.dtype), self.trained()
        )

    def trained(self) -> dict[str, Tensor]:
        adapter = self.manifest.adapter
        layout = adapter.trained_layout(self.model) if adapter else layout_of(self.model)
        return self._stored("params", layout, "float32")

    def _stored(self, tree: str, layout: Layout, dtype: str) -> dict[str, Tensor]:
        @functools.lru_cache(maxsize=1)  # each call of Orbax is slow, so take a layer at a time
        def module(wanted: str) -> Params:
            some = ((n, t) for n, t in tensors.items() if module_of(n) == wanted)
            return self._read(tree, {name: np.empty(t.shape, t.dtype) for name, t in some})

        def read(name: str, index: tuple) -> np.ndarray:
            return module(module_of(name))[name][index]

        tensors = {
            name: Tensor(
                weight.shape, jnp.dtype(weight.dtype(dtype)), functools.partial(read, name)
            )
            for name, weight in flatten(layout).items()
        }
        return tensors

    @property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        layout = quantized_layout(layout_of(self.model), self.quantization)
        return {name: weight.shape for name, weight in flatten(layout).items()}

    @functools.cached_property
    def _safetensors(self) -> dict[str, Tensor]:
        stored = open_safetensors(local_file(self.folder / _WEIGHTS))
        for name, shape in (shapes := self._shapes).items():
            if name not in stored or stored[name].shape != shape or stored[name].dtype is None:
                raise Damaged(self.folder, f"{_WEIGHTS} has no {name} of shape {shape}")
        return {name: stored[name] for name in shapes}

    def _read(self, tree: str, like: dict[str, Any]) -> dict[str, Any]:
        """Damage that one process meets is raised in all."""
        arrays, problem = {}, None
        try:
            if self.manifest.arrays == "orbax":
                arrays = _orbax().load(self.folder / "arrays", tree, like)
            else:
                arrays = {name: sharded(self._safetensors[name], x) for name, x in like.items()}
            if missing := [
                n for n in like if not isinstance(arrays.get(n), jax.Array | np.ndarray)
            ]:
                problem = f"its {tree} lack {missing[0]}"
        except Damaged as error:
            problem = error.reason
        if problem := next(filter(None, hosts.gather(problem)), None):
            raise Damaged(self.folder, problem)
        self._check(tree, arrays)
        return arrays

    def _check(self, tree: str, arrays: dict[str, Any]) -> None:
        if self.manifest.digests:
            for name, digest in digests.of_arrays(arrays).items():
                if digest != self.manifest.digests.get(tree, {}).get(name):
                    raise Damaged(self.folder, f"{name} in its {tree} is not what was saved")


def start_writing(
    folder: Path, model: ModelConfig, tokenizer: Tokenizer, trees: dict[str, Any], **details: Any
) -> Callable[[], None]:
    """Save a training state in the background, in every process. Call the result to finish."""
    flat = {name: flatten(tree) for name, tree in trees.items()}
    sums = {name: digests.of_arrays(arrays) for name, arrays in flat.items()}
    wait = _orbax().start_saving(folder / "arrays", flat)

    def finish() -> None:
        wait()
        if hosts.is_first():
            _describe(folder, model, tokenizer, sums, arrays="orbax", **details)

    return finish


def write_weights(
    folder: Path,
    model: ModelConfig,
    tokenizer: Tokenizer,
    tensors: Mapping[str, Tensor],
    **details: Any,
) -> None:
    sums: dict[str, int] = {}

    def read(name: str, index: tuple) -> np.ndarray:
        values = np.ascontiguousarray(tensors[name].read(index), tensors[name].dtype)
        sums.update(digests.of_arrays({name: values}))
        return values

    noted = {name: t._replace(read=functools.partial(read, name)) for name, t in tensors.items()}
    write_safetensors(folder / _WEIGHTS, noted)
    _describe(folder, model, tokenizer, {"params": sums}, arrays="safetensors", **details)


def _describe(
    folder: Path, model: ModelConfig, tokenizer: Tokenizer, sums: dict[str, Any], **details: Any
) -> None:
    """The manifest is written last, and marks the folder as whole."""
    tokenizer.save(folder / "tokenizer")
    files = {name: digests.of_bytes(content) for name, content in tokenizer.files.items()}
    sums = sums | {"tokenizer": files}
    manifest = Manifest(model=model, eos_token=tokenizer.eos_token, digests=sums, **details)
    values = manifest.model_dump(mode="json")
    write_json(folder / MANIFEST, values | {"seal": digests.seal(values)})


def _orbax() -> Any:
    from llm.checkpoint import arrays  # slow to import, and not needed for converted weights

    return arrays
