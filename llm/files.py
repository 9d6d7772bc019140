"""Where files may be, where caches go, and writes that are whole or absent."""

import contextlib
import functools
import glob
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import psutil

from llm.errors import UserError

BUCKET_SCHEMES = ["gs"]
MAX_SMALL_BYTES = 1 << 28


def location(path: str | os.PathLike[str]) -> Path:
    """A local path, or one in a bucket."""
    scheme, is_url, _ = str(path).partition("://")
    if not is_url:
        return local_path(path)
    if scheme not in BUCKET_SCHEMES:
        raise UserError(f"{path}: only local paths and gs:// work; mount the storage or copy it")
    from upath import UPath  # slow to import

    remote = UPath(str(path), use_listings_cache=False)  # other hosts write there too
    _check_access(remote.fs, remote.path.partition("/")[0])
    return cast(Path, remote)


@functools.cache
def _check_access(file_system: Any, bucket: str) -> None:
    try:
        file_system.exists(f"{bucket}/.ropewalk")
    except Exception as error:  # the errors of the client and of its credentials share no base
        raise UserError(f"cannot use the bucket {bucket}: {error}; check the credentials") from None


def local_path(path: str | os.PathLike[str]) -> Path:
    """`path` with `~` expanded. `Path` alone would take a URL for a folder named `s3:`."""
    if "://" in str(path):
        raise UserError(f"{path}: this must be a local path; mount the storage or copy it")
    return Path(os.path.expanduser(path))


def is_remote(path: Path) -> bool:
    return not isinstance(path, Path)


def stamp(path: Any) -> Any:
    """Changes whenever a file does. The change time catches edits that restore the other two."""
    if is_remote(path):
        return path.fs.ukey(path.path)
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def make_folder(path: Path) -> None:
    if not is_remote(path):  # a bucket has no folders, and the call might create a bucket
        path.mkdir(parents=True, exist_ok=True)


def remove_folder(path: Any) -> None:
    if not is_remote(path):
        shutil.rmtree(path, ignore_errors=True)
    elif names := path.fs.find(path.path):
        path.fs.rm(names)


def cache_folder(name: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ropewalk")
    return local_path(os.environ.get("ROPEWALK_CACHE") or default) / name


def write_atomically(path: Path, content: bytes) -> None:
    if is_remote(path):
        path.write_bytes(content)
        return
    make_folder(path.parent)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=1).encode() + b"\n")


def read_small(path: Path) -> bytes:
    """A file of settings, an index or a tokenizer."""
    if path.stat().st_size > MAX_SMALL_BYTES:
        raise UserError(f"{path}: such a file may hold at most {MAX_SMALL_BYTES >> 20} MiB")
    return path.read_bytes()


def read_json(path: Path) -> Any:
    content = read_small(path)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def read_json_object(path: Path) -> dict[str, Any]:
    if not isinstance(value := read_json(path), dict):
        raise UserError(f"{path}: expected a JSON object")
    return value


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A scratch folder that becomes `path` if all goes well, and is removed if not."""
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise UserError(f"{path} exists; remove it or name another destination")
    path = path.resolve()
    for stale in path.parent.glob(f".{glob.escape(path.name)}.*.partial/"):
        owner = stale.suffixes[-2][1:]
        if owner.isdigit() and not psutil.pid_exists(int(owner)):  # it was killed
            shutil.rmtree(stale, ignore_errors=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    scratch.mkdir(parents=True)
    try:
        yield scratch
        scratch.rename(path)  # fails, and destroys nothing, if the destination has been filled
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
