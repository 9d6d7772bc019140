"""Opens any kind of MODEL, and converts between the kinds."""

import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from llm import hub, messages
from llm.checkpoint.folder import MANIFEST, Checkpoint, write_weights
from llm.checkpoint.hf import exporting, peft
from llm.checkpoint.hf.importing import HfModel, read_config
from llm.checkpoint.series import survey
from llm.checkpoint.tensors import Source, Tensor
from llm.data.tokenizer import COMPANIONS, FILES, Tokenizer, load_tokenizer
from llm.errors import UserError
from llm.files import is_remote, local_path, location, new_folder
from llm.model.config import ModelConfig
from llm.model.rescaling import Wish, as_published, rescaled

log = logging.getLogger(__name__)

_DTYPES = {"float32": jnp.float32, "bfloat16": jnp.bfloat16, "float16": jnp.float16}


def open_source(source: str | os.PathLike[str]) -> Source:
    """A run folder's latest checkpoint, a checkpoint, a Hugging Face folder or a Hub model."""
    if checkpoint := _own_checkpoint(source):
        return checkpoint
    architecture(source)  # refuse before a long download
    weights = ["model*.safetensors", "model.safetensors.index.json"]
    return HfModel(hub.fetch(source, [*FILES, *COMPANIONS, *weights]))


def open_unquantized(source: str | os.PathLike[str]) -> Source:
    if kind := (opened := open_source(source)).quantization:
        raise UserError(f"{source} is quantized to {kind}; take the model that it was made from")
    return opened


def architecture(source: str | os.PathLike[str]) -> ModelConfig:
    """Of any source, without its weights."""
    if checkpoint := _own_checkpoint(source):
        return checkpoint.model
    if ((path := hub.fetch(source, ["config.json"])) / "config.json").is_file():
        return read_config(path)[1]
    problem = "holds no finished checkpoint" if path.is_dir() else "is not a folder"
    raise UserError(
        f"{source} {problem}; name a run folder, a checkpoint, a Hugging Face folder, "
        "or a Hub model as owner/name"
    )


def tokenizer_of(source: str | os.PathLike[str]) -> Tokenizer:
    """Of any source, without its weights."""
    checkpoint = _own_checkpoint(source)
    return checkpoint.tokenizer() if checkpoint else load_tokenizer(str(source))


def _own_checkpoint(source: str | os.PathLike[str]) -> Checkpoint | None:
    if ((path := location(source)) / MANIFEST).is_file():
        return Checkpoint(path)
    found, damaged = survey(path)
    if damaged:
        raise UserError(f"{damaged[0]}. Name one of the run's other checkpoints")
    return found[-1] if found else None


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    to: str = "ropewalk",
    dtype: str | None = None,
    *,
    rope: Wish | None = None,
    factor: float | None = None,
    original_length: int | None = None,
) -> Path:
    """Stream a model into a new folder. Weights keep their type unless `dtype` is given."""
    writers: dict[str, Callable] = {"ropewalk": write_weights, "hf": exporting.write}
    if to not in (*writers, "peft"):
        raise UserError(f"cannot convert to {to!r}; choose {', '.join(writers)} or peft")
    if dtype is not None and dtype not in _DTYPES:
        raise UserError(f"dtype {dtype!r} is not one of {', '.join(_DTYPES)}")
    with new_folder(local_path(destination)) as folder:
        opened = open_unquantized(source)
        model = rescaled(opened.model, rope, factor, original_length)
        model = model if rope is None else as_published(model)
        if to == "peft":
            if not (isinstance(opened, Checkpoint) and (adapter := opened.manifest.adapter)):
                raise UserError(f"{source} has no adapters; only a run with lora does")
            if rope is not None or opened.manifest.run["config"]["rope"]:
                raise UserError("an adapter cannot carry a RoPE scaling; convert it --to hf")
            if not is_remote(location(adapter.base)) and _own_checkpoint(adapter.base):
                log.warning(
                    "PEFT needs its base too: ropewalk convert %s DEST --to hf", adapter.base
                )
            write, tensors = functools.partial(peft.write, adapter), opened.trained()
        else:
            write, tensors = functools.partial(writers[to]), opened.tensors()

        def converted(name: str, tensor: Tensor) -> Tensor:
            wanted = np.dtype(_DTYPES[dtype] if dtype else tensor.dtype)

            def read(index: tuple) -> np.ndarray:
                values = tensor.read(index)
                advance(values.nbytes)
                if dtype == "float16" and abs(values).max() > np.finfo(np.float16).max:
                    raise UserError(f"{name} has values too large for float16; use bfloat16")
                return values.astype(wanted, copy=False)

            return Tensor(tensor.shape, wanted, read)

        with messages.progress("converting", sum(t.nbytes for t in tensors.values())) as advance:
            write(
                folder, model, opened.tokenizer(), {n: converted(n, t) for n, t in tensors.items()}
            )
    return local_path(destination)
