"""Heat maps of attention, of induction scores and of the experts' load."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure

_MOST_LABELS = 40


def of_attention(
    kind: str, maps: np.ndarray, queries: Sequence[str], keys: Sequence[str], layers: Sequence[int]
) -> Iterator[tuple[str, Figure]]:
    """Every layer averaged over its heads, and then each head of `layers`."""
    means = {f"layer {n}": layer.mean(0) for n, layer in enumerate(maps)}
    yield kind, _panels(f"{kind} attention, averaged over heads", means, queries, keys)
    for n in layers:
        heads = {f"head {h}": head for h, head in enumerate(maps[n])}
        heads["average"] = means[f"layer {n}"]
        yield f"{kind}-layer-{n}", _panels(f"{kind} attention, layer {n}", heads, queries, keys)


def by_layer(values: np.ndarray, across: str, label: str) -> Figure:
    figure = Figure(figsize=(7, 5), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(values, vmin=0, aspect="auto"), label=label)
    axes.set(xlabel=across, ylabel="layer")
    axes.locator_params(integer=True)
    return figure


def _panels(
    title: str, maps: Mapping[str, np.ndarray], queries: Sequence[str], keys: Sequence[str]
) -> Figure:
    columns = math.ceil(math.sqrt(len(maps)))
    rows, longest = math.ceil(len(maps) / columns), max(len(queries), len(keys))
    side = max(2.0, 0.11 * longest) if longest <= _MOST_LABELS else 2.5
    figure = Figure(figsize=(side * columns + 2, side * rows + 1.4), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False).ravel()
    for n, (axes, (name, values)) in enumerate(zip(grid, maps.items(), strict=False)):
        image = axes.imshow(values, norm="linear", vmin=0, vmax=1, aspect="auto", cmap="magma")
        axes.set_title(name, fontsize=9)
        edges = n + columns >= len(maps), n % columns == 0
        for axis, names, shown in zip(
            (axes.xaxis, axes.yaxis), (keys, queries), edges, strict=True
        ):
            if not shown:
                axis.set_ticks([])
            elif longest <= _MOST_LABELS:
                axis.set_ticks(range(len(names)), _legible(names), fontsize=7, parse_math=False)
        axes.tick_params("x", labelrotation=90)
    for axes in grid[len(maps) :]:
        axes.remove()
    figure.colorbar(image, ax=grid[: len(maps)], shrink=0.6)
    figure.suptitle(f"{title}: each row is a query")
    return figure


def _legible(tokens: Sequence[str]) -> list[str]:
    """A token that the font cannot draw is shown by its position."""
    known = font_manager.get_font(
        font_manager.findfont(font_manager.FontProperties())
    ).get_charmap()
    spelt = (repr(token)[1:-1] for token in tokens)
    return [text if all(ord(c) in known for c in text) else f"#{n}" for n, text in enumerate(spelt)]
