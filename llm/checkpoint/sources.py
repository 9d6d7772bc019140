"""Opens any kind of MODEL, and converts between the kinds."""

import os
from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from llm import hub, messages
from llm.checkpoint.folder import MANIFEST, Checkpoint, write_weights
from llm.checkpoint.hf import exporting
from llm.checkpoint.hf.importing import HfModel, read_config
from llm.checkpoint.series import checkpoints_of
from llm.checkpoint.tensors import Source, Tensor
from llm.data.tokenizer import COMPANIONS, FILES
from llm.errors import UserError
from llm.files import local_path, new_folder

_DTYPES = {"float32": jnp.float32, "bfloat16": jnp.bfloat16, "float16": jnp.float16}


def open_source(source: str | os.PathLike[str]) -> Source:
    """A run folder's latest checkpoint, a checkpoint, a Hugging Face folder or a Hub model."""
    path = hub.fetch(source, ["config.json"])
    if (path / MANIFEST).is_file():
        return Checkpoint(path)
    if found := checkpoints_of(path):
        return found[max(found)]
    if (path / "config.json").is_file():
        read_config(path)  # refuse before a long download
        weights = ["model*.safetensors", "model.safetensors.index.json"]
        return HfModel(hub.fetch(source, [*FILES, *COMPANIONS, *weights]))
    problem = "holds no finished checkpoint" if path.is_dir() else "is not a folder"
    raise UserError(
        f"{source} {problem}; name a run folder, a checkpoint, a Hugging Face folder, "
        "or a Hub model as owner/name"
    )


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    to: str = "ropewalk",
    dtype: str | None = None,
) -> Path:
    """Stream a model into a new folder. Weights keep their type unless `dtype` is given."""
    writers: dict[str, Callable] = {"ropewalk": write_weights, "hf": exporting.write}
    if to not in writers:
        raise UserError(f"cannot convert to {to!r}; choose {' or '.join(writers)}")
    if dtype is not None and dtype not in _DTYPES:
        raise UserError(f"dtype {dtype!r} is not one of {', '.join(_DTYPES)}")
    columns = "converting", BarColumn(), DownloadColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=messages.console, disable=not messages.console.is_terminal)
    with new_folder(local_path(destination)) as folder:
        opened = open_source(source)
        tokenizer, tensors = opened.tokenizer(), opened.tensors()
        task = bar.add_task("", total=sum(tensor.nbytes for tensor in tensors.values()))

        def converted(name: str, tensor: Tensor) -> Tensor:
            wanted = np.dtype(_DTYPES[dtype] if dtype else tensor.dtype)

            def read(index: tuple) -> np.ndarray:
                values = tensor.read(index)
                bar.advance(task, values.nbytes)
                if dtype == "float16" and abs(values).max() > np.finfo(np.float16).max:
                    raise UserError(f"{name} has values too large for float16; use bfloat16")
                return values.astype(wanted, copy=False)

            return Tensor(tensor.shape, wanted, read)

        with bar:
            tensors = {name: converted(name, tensor) for name, tensor in tensors.items()}
            writers[to](folder, opened.model, tokenizer, tensors)
    return local_path(destination)
