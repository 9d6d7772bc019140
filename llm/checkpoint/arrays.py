"""Trees of arrays on disk. The only importer of Orbax.

Trees are stored flat, by the dotted paths of their leaves, so no class name is in the format.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from orbax.checkpoint import v1 as orbax

from llm.errors import UserError


def start_saving(folder: Path, trees: dict[str, Any]) -> Callable[[], None]:
    """Returns once the arrays may be donated. Call the result to wait until they are on disk."""
    flat = {name: _flatten(tree) for name, tree in trees.items()}
    return orbax.save_checkpointables_async(folder.absolute(), flat).result


def load(folder: Path, name: str, like: Any) -> Any:
    """The tree `name`, with the structure, types and shardings of the abstract tree `like`."""
    wanted = _flatten(like)
    try:
        found = orbax.load_checkpointables(folder.absolute(), {name: wanted})[name]
    except Exception as error:  # Orbax wraps the errors of its storage in the base class
        raise UserError(f"{folder}: cannot read {name}: {str(error)[:400]}") from error
    return jax.tree.unflatten(jax.tree.structure(like), [found[key] for key in wanted])


def _flatten(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
