"""`llm.convert`."""

import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from llm import messages
from llm.checkpoint.folder import Checkpoint, write_weights
from llm.checkpoint.hf import exporting, peft
from llm.checkpoint.sources import open_unquantized, own_checkpoint
from llm.checkpoint.tensors import Tensor
from llm.errors import UserError
from llm.files import is_remote, local_path, location, new_folder
from llm.model.rescaling import Wish, as_published, rescaled

log = logging.getLogger(__name__)

_DTYPES = {"float32": jnp.float32, "bfloat16": jnp.bfloat16, "float16": jnp.float16}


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
        write: Callable
        if to == "peft":
            if not (isinstance(opened, Checkpoint) and (adapter := opened.manifest.adapter)):
                raise UserError(f"{source} has no adapters; only a run with lora does")
            if rope is not None or opened.manifest.run["config"]["rope"]:
                raise UserError("an adapter cannot carry a RoPE scaling; convert it --to hf")
            if not is_remote(location(adapter.base)) and own_checkpoint(adapter.base):
                log.warning(
                    "PEFT needs its base too: ropewalk convert %s DEST --to hf", adapter.base
                )
            write, tensors = functools.partial(peft.write, adapter), opened.trained()
        else:
            write, tensors = writers[to], opened.tensors()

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
