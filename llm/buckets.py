"""What a bucket lacks: memory maps, appends and locks."""

import contextlib
import glob
import hashlib
import logging
import math
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from llm.cluster import hosts
from llm.errors import UserError
from llm.files import cache_folder, is_remote, new_folder, stamp

log = logging.getLogger(__name__)

LEASE_SECONDS = 60.0


class Taken(UserError):
    """Another job holds the lock."""


def local_copy(folder: Path, patterns: Sequence[str]) -> Path:
    """A folder on this host with the matching files. They are fetched once, until they change."""
    if not is_remote(folder):
        return folder
    found = sorted({file for pattern in patterns for file in folder.glob(pattern)})
    key = hashlib.sha256(repr([(str(file), stamp(file)) for file in found]).encode())
    copy = cache_folder("buckets") / key.hexdigest()[:24]
    with (
        hosts.watched("waiting for a copy", math.inf),
        filelock.FileLock(copy.with_suffix(".lock")),
    ):
        if not copy.exists():
            with new_folder(copy) as scratch:
                for file in found:
                    _copy(file, scratch / file.name)
    return copy


def local_file(path: Path) -> Path:
    return local_copy(path.parent, [glob.escape(path.name)]) / path.name


class Mirror:
    """A local folder to write in. If `home` is in a bucket, `upload` brings it up to date."""

    def __init__(self, home: Path, stack: contextlib.ExitStack, continued: Sequence[str]) -> None:
        """The files named in `continued` start as they are at home."""
        self.folder = self._home = home
        self._uploaded: dict[Path, Any] = {}
        if is_remote(home):
            self.folder = cache_folder("buckets") / f"mirror-{uuid.uuid4().hex}"
            self.folder.mkdir(parents=True)
            stack.callback(shutil.rmtree, self.folder)
            for name in continued:
                if (home / name).exists():
                    _copy(home / name, self.folder / name)

    def upload(self) -> None:
        for file in self.folder.rglob("*") if is_remote(self._home) else ():
            if file.is_file() and self._uploaded.get(file) != (now := stamp(file)):
                (self._home / file.relative_to(self.folder).as_posix()).write_bytes(
                    file.read_bytes()
                )
                self._uploaded[file] = now


@contextlib.contextmanager
def locked(path: Path, wait: bool) -> Iterator[Callable[[], None]]:
    """Holds a lock file, or a lease in a bucket. Gives a check that raises if it has been lost."""
    if is_remote(path):
        with _leased(path, wait) as check:
            yield check
        return
    try:
        held = filelock.FileLock(path).acquire(blocking=wait)
    except filelock.Timeout:
        raise _taken(path) from None
    with held:
        yield lambda: None


@contextlib.contextmanager
def _leased(folder: Path, wait: bool) -> Iterator[Callable[[], None]]:
    """The highest-numbered file in `folder` is the lease, which its holder keeps rewriting.

    A job takes over by creating the next number, which only one can do. It goes by its own clock
    alone: a lease is free once it is empty, or has been watched not to change.
    """

    def latest() -> int:
        return max((int(file.name) for file in folder.glob("[0-9]*")), default=0)

    def check() -> None:
        if latest() != number:
            raise _taken(folder)

    def renew() -> None:
        while not released.wait(LEASE_SECONDS / 6):
            try:
                (folder / str(number)).write_bytes(uuid.uuid4().bytes)
            except Exception as error:  # the next try may succeed, and `check` guards the writes
                log.warning("could not renew %s: %s", folder, error)

    while True:
        number = latest() + 1
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            if number == 1 or _lapses(folder / str(number - 1)):
                with (folder / str(number)).open("xb") as file:
                    file.write(uuid.uuid4().bytes)
                break
        if not wait:
            raise _taken(folder)
    released = threading.Event()
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield check
    finally:
        released.set()
        renewer.join()
        (folder / str(number)).write_bytes(b"")


def _lapses(lease: Path) -> bool:
    if content := lease.read_bytes():
        log.info("waiting up to %.0f s to see whether %s is still held", LEASE_SECONDS, lease)
        for _ in range(20):
            time.sleep(LEASE_SECONDS / 20)
            if (now := lease.read_bytes()) != content:
                return not now
    return True


def _taken(lock: Path) -> Taken:
    return Taken(f"another job is writing in {lock.parent}; stop it or change run_dir")


def _copy(source: Path, destination: Path) -> None:
    with source.open("rb") as reader, destination.open("wb") as writer:
        while True:
            with hosts.watched(f"fetching {source}"):
                if not writer.write(reader.read(1 << 24)):
                    return
