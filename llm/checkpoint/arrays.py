"""Trees of arrays on disk. The only importer of Orbax.

Trees are stored flat, by the dotted paths of their leaves, so no class name is in the format.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from orbax.checkpoint import v1 as orbax

from llm.cluster import hosts
from llm.errors import Damaged
from llm.files import is_remote

type Arrays = dict[str, Any]

# Failures of the storage, which say nothing against the checkpoint. Error 2 is a missing file.
_PASSING = re.compile(
    r"PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|DEADLINE_EXCEEDED|(Errno|OS error) (?!2\b)\d"
)


def start_saving(folder: Path, trees: dict[str, Arrays]) -> Callable[[], None]:
    """Returns once the arrays may be donated. Call the result to wait until they are on disk."""
    context = orbax.Context()
    context.asynchronous.timeout_secs = max(1200, hosts.SLOW * hosts.timeout())
    with context:
        wait = orbax.save_checkpointables_async(address(folder), trees).result

    def finish() -> None:
        try:
            wait()
        except Exception as error:  # Orbax wraps the errors of its storage in all kinds
            raise OSError(f"cannot save {folder}: {_reason(error)}") from error

    return finish


def load(folder: Path, name: str, like: Arrays) -> Arrays:
    """Some of the tree `name`, with the types and shardings of the abstract `like`."""
    context = orbax.Context()
    context.pytree.loading.partial_load = True
    # Each process on its own: at Orbax's barriers the rest would wait for one that met damage.
    context.multiprocessing.primary_host = jax.process_index()
    context.multiprocessing.active_processes = {jax.process_index()}
    try:
        with context:
            return orbax.load_checkpointables(address(folder), {name: like})[name]
    except Exception as error:
        if "RESOURCE_EXHAUSTED" in str(error) or isinstance(error, MemoryError):
            raise
        if _PASSING.search(reason := _reason(error)):
            raise OSError(f"cannot read {folder}: {reason}") from error
        raise Damaged(folder.parent, f"its {name} cannot be read: {reason}") from error


def address(folder: Path) -> str:
    """Orbax reaches a bucket through a client of its own."""
    return str(folder if is_remote(folder) else folder.absolute())


def _reason(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return (
        str(error).partition(" [tensorstore_spec")[0].partition(" [source loc")[0][:400]
    )  # TensorStore appends its whole specification
