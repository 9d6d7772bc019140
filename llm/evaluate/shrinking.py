"""`llm.quantize`: saves a smaller model, and says what that costs."""

import os
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from llm import hardware
from llm.checkpoint.folder import write_weights
from llm.checkpoint.sources import open_unquantized
from llm.checkpoint.tensors import Tensor
from llm.cluster import hosts
from llm.errors import UserError
from llm.evaluate.perplexity import Paths, perplexity
from llm.files import local_path, new_folder
from llm.inference.loading import load
from llm.inference.model import Model
from llm.model.weights import flatten


def quantize(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    to: str = "int8",
    *,
    text: Paths = (),
    length: int = 512,
    max_windows: int = 8,
    text_field: str = "text",
) -> dict[str, Any]:
    """Without a `text`, a decoder is scored on Python's own help."""
    hardware.start()
    if hosts.count() > 1:
        raise UserError("quantize runs as one process; a job of several can quantize at load time")
    with new_folder(local_path(destination)) as folder, tempfile.TemporaryDirectory() as scratch:
        opened = open_unquantized(source)
        scored = opened.model.type == "decoder" and bool(text or opened.tokenizer().content)
        sample = Path(scratch, "help.txt")
        sample.write_text("\n".join(dict.fromkeys(topics.values())), "utf-8")

        def measured(model: Model) -> float:
            size = min(length, model.config.max_length or length)
            return perplexity(
                model, text or sample, size, max_windows=max_windows, text_field=text_field
            )["perplexity"]

        model = load(source, "float32", quantize=to)  # so the parts that stay are not rounded
        tensors = {
            name: Tensor(x.shape, x.dtype, lambda index, x=x: np.asarray(x)[index])  # type: ignore[misc]
            for name, x in flatten(model.params).items()
        }
        write_weights(folder, model.config, model.tokenizer, tensors, quantization=to)
        sizes = [sum(x.nbytes for x in each.values()) for each in (opened.tensors(), tensors)]
        del model, tensors
        before, after = (measured(load(each)) if scored else None for each in (source, folder))
    return {
        "checkpoint": str(destination),
        "quantization": to,
        "bytes": {"before": sizes[0], "after": sizes[1]},
        "perplexity": {"before": before, "after": after} if scored else None,
    }
