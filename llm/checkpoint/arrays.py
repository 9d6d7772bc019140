"""Trees of arrays on disk. The only importer of Orbax.

Trees are stored flat, by the dotted paths of their leaves, so no class name is in the format.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from orbax.checkpoint import v1 as orbax

from llm.errors import UserError
from llm.model.weights import flatten, unflatten


def start_saving(folder: Path, trees: dict[str, Any]) -> Callable[[], None]:
    """Returns once the arrays may be donated. Call the result to wait until they are on disk."""
    flat = {name: flatten(tree) for name, tree in trees.items()}
    return orbax.save_checkpointables_async(folder.absolute(), flat).result


def load(folder: Path, name: str, like: Any) -> Any:
    """The tree `name`, or a part of it, with the types and shardings of the abstract `like`."""
    wanted = flatten(like)
    context = orbax.Context()
    context.pytree.loading.partial_load = True
    try:
        with context:
            found = orbax.load_checkpointables(folder.absolute(), {name: wanted})[name]
    except Exception as error:  # Orbax wraps the errors of its storage in the base class
        raise UserError(f"{folder}: cannot read {name}: {str(error)[:400]}") from error
    return unflatten(found, like)
