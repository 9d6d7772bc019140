"""One file for each family, which defines `FAMILY`."""

import importlib
import pkgutil

from llm.checkpoint.hf.family import Family

_FOUND = [
    importlib.import_module(f"{__name__}.{m.name}").FAMILY for m in pkgutil.iter_modules(__path__)
]
FAMILIES: dict[str, Family] = {family.name: family for family in _FOUND}
