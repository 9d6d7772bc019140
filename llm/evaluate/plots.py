"""The pictures of a sweep."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from llm.evaluate.retrieval import Result


def of_sweep(figures: Result) -> Iterator[tuple[str, Figure]]:
    results, original = figures["results"], figures["original_length"]
    if scored := [result for result in results if "loss" in result]:
        longest = {result["scaling"]: result["by_position"] for result in scored}  # they come last
        figure, axes = _single()
        draw_losses(axes, longest, original)
        yield "loss", figure
    for task in dict.fromkeys(result["task"] for result in results if result.get("by_depth")):
        yield task, _heat_maps([result for result in results if result["task"] == task], original)
    if rotary := [row for row in figures["scalings"] if row["rope"]]:
        yield "frequencies", _frequencies(rotary, original)


def draw_losses(axes: Any, curves: Mapping[str, Sequence[Result]], trained_length: int) -> None:
    for number, (label, ranges) in enumerate(curves.items()):
        places = [(each["first"] + each["last"]) / 2 for each in ranges]
        axes.plot(places, [each["loss"] for each in ranges], _style(number), label=label)
    _finish(axes, trained_length, xlabel="position of the token", ylabel="loss (nats a token)")


def _frequencies(rows: Sequence[Result], original: int) -> Figure:
    figure, axes = _single()
    for number, row in enumerate(rows):
        louder = f", amplitude {row['magnitude']:.2f}" if row["magnitude"] != 1 else ""
        axes.semilogx(
            row["wavelengths"], row["slowed_by"], _style(number), label=row["scaling"] + louder
        )
    _finish(
        axes, original, xlabel="wavelength of a rotary pair (tokens)", ylabel="frequency divided by"
    )
    return figure


def _heat_maps(results: Sequence[Result], original: int) -> Figure:
    labels = list(dict.fromkeys(result["scaling"] for result in results))
    lengths = sorted({result["length"] for result in results})
    depths = [f"{row['depth']:.0%}" for row in results[0]["by_depth"]]
    width = 1.2 + 0.62 * len(lengths)
    columns = max(1, min(len(labels), int(10 / width)))
    rows = -(-len(labels) // columns)
    figure = Figure((width * columns, (1.1 + 0.3 * len(depths)) * rows), layout="constrained")
    for number, label in enumerate(labels, 1):
        own = (result["by_depth"] for result in results if result["scaling"] == label)
        scores = np.array([[row["score"] for row in by_depth] for by_depth in own]).T
        axes = figure.add_subplot(
            rows, columns, number, title=label, xlabel="length", ylabel="depth"
        )
        axes.imshow(scores, "viridis", vmin=0, vmax=1, aspect="auto")
        axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths], fontsize=8)
        axes.set_yticks(range(len(depths)), depths, fontsize=8)
        for (y, x), score in np.ndenumerate(scores):
            colour = "black" if score > 0.5 else "white"
            axes.text(
                x, y, f"{100 * score:.0f}", ha="center", va="center", color=colour, fontsize=8
            )
        if 0 < (inside := sum(length <= original for length in lengths)) < len(lengths):
            axes.axvline(inside - 0.5, color="red", linestyle="--")
    return figure


def _single() -> tuple[Figure, Any]:
    figure = Figure((9, 4.2), layout="constrained")
    return figure, figure.subplots()


def _style(number: int) -> str:
    return f"C{number % 10}{['-', '--', ':'][number // 10 % 3]}"


def _finish(axes: Any, trained_length: int, **labels: str) -> None:
    if trained_length:
        axes.axvline(trained_length, color="grey", linestyle="--", label="trained length")
    axes.set(**labels)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=9, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
