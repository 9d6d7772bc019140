"""Splits tokenizing over the processes of a job. The result does not depend on their number."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from llm.cluster import hosts
from llm.data.encoding import Chunk, encode_files
from llm.data.readers import File
from llm.data.tokenizer import Tokenizer

type Stretch = tuple[range, list[File]]
"""Consecutive files, and the processes that take turns at their chunks."""


def encode_together(files: Sequence[File], tokenizer: Tokenizer, parts: Path) -> Iterator[Chunk]:
    """All the chunks in order, for one process to read. `parts` is a folder that they share."""
    if hosts.count() == 1:
        return encode_files(files, tokenizer)
    sizes = hosts.from_first(lambda: [file.path.stat().st_size for file in files])
    stretches, me = divide(files, sizes, hosts.count()), hosts.index()
    for number, (team, members) in enumerate(stretches):
        if me in team:
            with (parts / f"{number}-{me}").open("wb") as part:
                for chunk in _watched(encode_files(members, tokenizer, team.index(me), len(team))):
                    for values in ([len(chunk.ids), len(chunk.starts)], *chunk):
                        part.write(np.asarray(values, "<u4").tobytes())
    hosts.barrier()
    return _watched(_merged(stretches, parts))


def divide(files: Sequence[File], sizes: Sequence[int], processes: int) -> list[Stretch]:
    """Each process has an equal run of the bytes, and a file goes to all whose runs it touches."""
    ends = list(itertools.accumulate(max(size, 1) for size in sizes))
    teams = [
        range(start * processes // ends[-1], (end - 1) * processes // ends[-1] + 1)
        for start, end in itertools.pairwise([0, *ends])
    ]
    runs = itertools.groupby(zip(teams, files, strict=True), lambda pair: pair[0])
    return [(team, [file for _, file in run]) for team, run in runs]


def _merged(stretches: Sequence[Stretch], parts: Path) -> Iterator[Chunk]:
    for number, (team, _) in enumerate(stretches):
        paths = [parts / f"{number}-{process}" for process in team]
        with contextlib.ExitStack() as stack:
            streams = [_read(stack.enter_context(path.open("rb"))) for path in paths]
            for turn in itertools.zip_longest(*streams):
                yield from filter(None, turn)
        for path in paths:
            path.unlink()


def _read(part: IO[bytes]) -> Iterator[Chunk]:
    def numbers(count: int) -> np.ndarray:
        return np.frombuffer(part.read(4 * count), "<u4").astype(np.int64)

    while len(counts := numbers(2)):
        yield Chunk(*map(numbers, counts))


def _watched(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    while True:
        with hosts.watched("tokenizing", hosts.SLOW):
            if (chunk := next(chunks, None)) is None:
                return
            yield chunk
