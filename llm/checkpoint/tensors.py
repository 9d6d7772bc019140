"""Arrays that are read only when asked for, and safetensors files of them."""

import abc
import functools
import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors

from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.model.config import ModelConfig
from llm.model.quantization import Kind
from llm.model.weights import Params, flatten, unflatten

_DTYPES: dict[str, np.dtype] = {
    "F32": np.dtype("float32"),
    "F16": np.dtype("float16"),
    "BF16": np.dtype(jnp.bfloat16),
    "I32": np.dtype("int32"),
}


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype | None
    """None for a type that no weight of ours has."""
    read: Callable[[tuple], np.ndarray]
    """Takes an index, and touches only that part of the file. `()` is everything."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Source(abc.ABC):
    """A model on disk, in any format."""

    folder: Path
    model: ModelConfig
    quantization: Kind | None = None

    @abc.abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @abc.abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """The parameters, by their dotted paths."""

    def params(self, like: Params) -> Params:
        """Those in the abstract tree `like`, in its types. Each host reads only its own shards."""
        tensors = self.tensors()
        return unflatten(
            {name: sharded(tensors[name], x) for name, x in flatten(like).items()}, like
        )


def sharded(tensor: Tensor, like: jax.ShapeDtypeStruct) -> jax.Array:
    def shard(index: Any) -> np.ndarray:  # a copy, so that no array leans on the file
        return np.array(tensor.read(index), like.dtype, order="C")

    return jax.make_array_from_callback(like.shape, like.sharding, shard)


def open_safetensors(path: Path) -> dict[str, Tensor]:
    """Each read maps its own tensor, so that resident memory does not grow with the file."""
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:  # validates the header
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is not a whole safetensors file: {error}") from None

    def read(entry: dict[str, Any], index: tuple) -> np.ndarray:
        start, shape = 8 + size + entry["data_offsets"][0], tuple(entry["shape"])
        return np.asarray(np.memmap(path, _DTYPES[entry["dtype"]], "r", start, shape))[index]

    return {
        name: Tensor(
            tuple(entry["shape"]), _DTYPES.get(entry["dtype"]), functools.partial(read, entry)
        )
        for name, entry in header.items()
        if name != "__metadata__"
    }


def write_safetensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """One tensor at a time; the library's own writer needs them all in memory."""
    names = {dtype: name for name, dtype in _DTYPES.items()}
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + tensor.nbytes]
        dtype = names[np.dtype(tensor.dtype)]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            file.write(np.ascontiguousarray(tensor.read(()), tensor.dtype).view(np.uint8))
        file.flush()
        os.fsync(file.fileno())


def module_of(name: str) -> str:
    """The layer that a parameter is in, or the parameter itself if it is in none."""
    return ".".join(name.split(".")[:2])


def describe(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return first + (f" and {len(others)} more" if others else "")
