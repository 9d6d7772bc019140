"""`llm.quantize`: saves a smaller model, and says what that costs."""

import logging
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
from llm.data.config import files_at
from llm.errors import UserError
from llm.evaluate.perplexity import Paths, perplexity
from llm.files import local_path, new_folder
from llm.inference.loading import load
from llm.model.weights import flatten

log = logging.getLogger(__name__)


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
    """Saves a smaller model, and scores a decoder on `text` or else on Python's own help."""
    hardware.start()
    if hosts.count() > 1:
        raise UserError("quantize runs as one process; a job of several can quantize at load time")
    if text:
        files_at(text, text_field)  # a wrong name is found before the work

    def measured(source: str | os.PathLike[str]) -> float:
        # Rounding a training checkpoint to bfloat16 would undo a part of a light fine-tuning.
        model = load(source, "float32" if exact else "auto")
        size = min(length, model.config.max_length or length)
        with tempfile.TemporaryDirectory() as scratch:
            sample = Path(scratch, "help.txt")
            sample.write_text("\n".join(dict.fromkeys(topics.values())), "utf-8")
            return perplexity(
                model, text or sample, size, max_windows=max_windows, text_field=text_field
            )["perplexity"]

    with new_folder(local_path(destination)) as folder:
        opened = open_unquantized(source)
        model = load(source, "float32", quantize=to)  # so the parts that stay are not rounded
        tensors = {
            name: Tensor(x.shape, x.dtype, lambda index, x=x: np.asarray(x)[index])  # type: ignore[misc]
            for name, x in flatten(model.params).items()
        }
        write_weights(folder, model.config, model.tokenizer, tensors, quantization=to)
    log.info("saved %s", destination)
    sizes = [sum(x.nbytes for x in each.values()) for each in (opened.tensors(), tensors)]
    exact = opened.tensors()["embedding"].dtype == np.float32
    predicts = model.config.type == "decoder" and model.config.head != "score"
    scored = predicts and bool(text or model.tokenizer.content)
    del model, tensors
    before, after = (measured(x) if scored else None for x in (source, local_path(destination)))
    return {
        "checkpoint": str(destination),
        "quantization": to,
        "bytes": {"before": sizes[0], "after": sizes[1]},
        "perplexity": {"before": before, "after": after} if scored else None,
    }
