"""A law beside the runs that it was fitted to."""

import io
from pathlib import Path

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from llm.errors import UserError
from llm.files import write_atomically
from llm.scaling.law import Law, Runs


def save(runs: Runs, law: Law, path: Path) -> None:
    if (kind := path.suffix.lower()[1:]) not in ("png", "svg", "pdf"):
        raise UserError(f"{path}: a plot is a .png, .svg or .pdf file")
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    curves, errors = figure.subplots(1, 2)
    flops = 6 * runs.parameters * runs.tokens
    scale, colours = LogNorm(flops.min(), flops.max() * 1.001), colormaps["viridis"]
    sizes = np.geomspace(runs.parameters.min() / 1.5, runs.parameters.max() * 1.5, 200)
    budgets = np.geomspace(flops.min(), flops.max(), 7)
    for budget in budgets:
        curves.plot(sizes, law.loss(sizes, budget / 6 / sizes), color=colours(scale(budget)))
    best = np.array([list(law.best(budget).values()) for budget in budgets])
    curves.plot(best[:, 0], best[:, 2], "k*--", linewidth=0.8, label="best size")
    dots = {"c": flops, "norm": scale, "cmap": colours, "s": 14}
    figure.colorbar(curves.scatter(runs.parameters, runs.loss, label="runs", **dots), label="FLOPs")
    margin = 0.1 * np.ptp(runs.loss) + 0.01
    curves.set(xscale="log", xlabel="parameters", ylabel="loss", title="IsoFLOP curves of the law")
    curves.set(xlim=sizes[[0, -1]], ylim=(runs.loss.min() - margin, runs.loss.max() + margin))
    curves.legend()
    misses = 100 * (runs.loss / law.loss(runs.parameters, runs.tokens) - 1)
    errors.scatter(runs.tokens / runs.parameters, misses, **dots)
    errors.axhline(0, color="black", linewidth=0.8)
    errors.set(xscale="log", xlabel="tokens a parameter", ylabel="%", title="Runs above the law")
    for axis in (curves.xaxis, errors.xaxis):  # the usual labels collide over a short range
        low, high = axis.get_view_interval()
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axis.set(
            major_formatter=ticker.EngFormatter(sep=""), minor_formatter=ticker.NullFormatter()
        )
    figure.savefig(picture := io.BytesIO(), format=kind, dpi=110)
    write_atomically(path, picture.getvalue())
