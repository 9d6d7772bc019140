"""The examples of a store that a run trains or validates on."""

import dataclasses
import functools
import logging

import numpy as np

from llm.data.dialogues import Dialogues
from llm.data.examples import LOTS, Fate, parts_of
from llm.data.store import TokenStore
from llm.errors import UserError

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Selection:
    store: TokenStore
    wanted: Dialogues
    split: str
    low: float = 0.0
    high: float = 1.0
    """The share of the prompts, which a hash orders."""

    @functools.cached_property
    def _headers(self) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the examples in the share, and their fates."""
        starts = self.store.starts[:: 1 + parts_of(self.wanted)]
        fates, lots = (self.store.read(starts + n)[0] for n in (0, 1))
        inside = np.flatnonzero((self.low <= lots / LOTS) & (lots / LOTS < self.high))
        return inside, fates[inside]

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        return self._headers[0][self._headers[1] <= Fate.CUT]

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """[examples, parts]."""
        return self.store.document_lengths().reshape(-1, 1 + parts_of(self.wanted))[
            self.numbers, 1:
        ]

    @property
    def census(self) -> dict[str, int]:
        counts = np.bincount(self._headers[1], minlength=len(Fate)).tolist()
        return {fate.name.lower(): counts[fate] for fate in Fate}

    @property
    def tokens(self) -> int:
        return int((self.sizes if self.sizes.shape[1] == 3 else self.sizes[:, 0]).sum())

    @property
    def digest(self) -> str:
        return self.store.digest

    def __len__(self) -> int:
        return len(self.numbers)

    def parts(self, example: int) -> list[list[int]]:
        count = parts_of(self.wanted)
        header = self.numbers[example] * (1 + count)
        return [self.store.document(header + 1 + n) for n in range(count)]

    def report(self) -> None:
        """Says what is cut or left out, and refuses to go on with nothing."""
        counts = dict(zip(Fate, self.census.values(), strict=True))
        lost = ", ".join(
            f"{n:,} {fate.words}" for fate, n in counts.items() if n and fate > Fate.CUT
        )
        if not len(self):
            remedy = "; raise train.seq_len" if counts[Fate.TOO_LONG] else ""
            cause = lost or "objective.valid_fraction leaves it no prompt"
            raise UserError(f"the {self.split} data has no example to use: {cause}{remedy}")
        cut = f", {counts[Fate.CUT]:,} of them cut short" if counts[Fate.CUT] else ""
        text = f"{self.split}: {len(self):,} examples{cut}" + (lost and f"; left out {lost}")
        log.log(logging.WARNING if lost or cut else logging.INFO, "%s", text)
