"""Finds the files that a path, a folder or a glob names."""

import glob
import os
import unicodedata
from pathlib import Path
from typing import Any

from llm.errors import UserError
from llm.files import is_remote, location


def find(pattern: str) -> list[Path]:
    """The files at a path, below a folder or matching a glob, sorted. Hidden ones are left out."""
    path = location(pattern)
    if is_remote(path):
        return _find_in_bucket(path)
    # Hangul that was named on a Mac is stored letter by letter, and typed in syllables.
    spellings = [str(path), *(unicodedata.normalize(form, str(path)) for form in ("NFC", "NFD"))]
    found_as = ([s] if os.path.exists(s) else glob.glob(s, recursive=True) for s in spellings)
    matches: list[str] = next(filter(None, found_as), [])
    found = set()
    for match in matches:
        if os.path.isdir(match):
            found.update(glob.glob(os.path.join(glob.escape(match), "**"), recursive=True))
        found.add(match)
    files = sorted(Path(name) for name in found if not os.path.isdir(name))
    if not files:
        problem = "this folder has no files" if path.is_dir() else "no such file"
        problem += "; in a glob, write [ as [[]" * ("[" in pattern)
        raise UserError(f"{pattern}: {problem} (relative paths start at {Path.cwd()})")
    return files


def _find_in_bucket(path: Any) -> list[Path]:
    matches = [path.path] if path.exists() else path.fs.glob(path.path)
    names = {name for match in matches for name in path.fs.find(match)}
    given = set(path.path.split("/"))
    shown = [
        name
        for name in sorted(names, key=lambda name: name.split("/"))
        if not name.endswith("/")  # stands for a folder
        and not any(part.startswith(".") for part in set(name.split("/")) - given)
    ]
    if not shown:
        raise UserError(f"{path}: no such file")
    return [location(f"{path.protocol}://{name}") for name in shown]
