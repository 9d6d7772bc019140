"""`ropewalk scaling`."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

import llm
from llm.cli.options import STYLE, Json, Overrides, RunFile, ending_at_a_signal, listed, report
from llm.errors import UserError

app = typer.Typer(help="Predict a loss from smaller runs.", **STYLE)


@app.command()
def sweep(
    config: RunFile,
    shapes: Annotated[list[str], Option(help="Widths and layers, as in 64x2,128x4.")],
    tokens: Annotated[list[str], Option(help="To train each on, as in 1e6,2e6,4e6.")],
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Train a grid of sizes and lengths. Run the same command again to resume."""
    try:
        counts = [float(count) for count in listed(tokens)]
    except ValueError as error:
        raise UserError(f"--tokens: {error}") from None
    with ending_at_a_signal():
        figures = llm.sweep_scaling(config, listed(shapes), counts, overrides or ())
    report(figures if as_json else figures["table"])


@app.command()
def fit(
    table: Annotated[str, Argument(metavar="RUNS.csv", help="With parameters, tokens and loss.")],
    flops: Annotated[float | None, Option(help="A budget to find the best size for.")] = None,
    served: Annotated[float, Option(help="Tokens of inference that it must pay for too.")] = 0,
    plot: Annotated[str | None, Option(metavar="FILE", help="For the IsoFLOP curves.")] = None,
    bootstrap: Annotated[int, Option(help="Resamples for the intervals.")] = 200,
    as_json: Json = False,
) -> None:
    """Fit L = E + A / N^alpha + B / D^beta."""
    f = llm.fit_scaling(table, flops=flops, served=served, bootstrap=bootstrap, plot=plot)
    if as_json:
        return report(f)
    lines = [f"L = E + A / N^alpha + B / D^beta, from {f['runs']} runs, with 90% intervals"]
    lines += _with_intervals(f)
    lines += [
        f"It is off by {f['mean_error']:.2%} on average, and {f['largest_error']:.2%} at most."
    ]
    if best := f.get("best"):
        lines += [
            "",
            f"Best for {flops:g} FLOPs ({best['beyond_runs']:.3g} times the largest run's):",
        ]
        lines += _with_intervals(best)
    if f["doubts"]:
        lines += ["", "These runs cannot pin the law down:", *(f"  {d}" for d in f["doubts"])]
    report("\n".join(lines))


def _with_intervals(f: dict[str, Any]) -> list[str]:
    return [
        f"  {name:11}{f[name]:<11.4g}{low:.4g} to {high:.4g}"
        for name, (low, high) in f["intervals"].items()
    ]
