"""A sweep's files: JSON, CSV, pictures, and one page that needs no other file."""

import base64
import csv
import importlib.resources
import io
from pathlib import Path

import jinja2

from llm.evaluate import plots
from llm.evaluate.advice import TOLERANCE
from llm.evaluate.retrieval import THRESHOLD, Result
from llm.files import location, write_atomically, write_json

_COLUMNS = (
    "scaling",
    "task",
    "length",
    "depth",
    "score",
    "loss",
    "low",
    "high",
    "samples",
    "tokens",
    "bits_per_byte",
    "seconds_per_window",
    "seconds_per_prompt",
    "peak_memory_bytes",
)


def write(folder: Path, figures: Result) -> None:
    write_json(folder / "sweep.json", figures)
    write_atomically(folder / "sweep.csv", _table(figures["results"]).encode())
    if file := (advised := figures["recommendation"]).get("file"):
        write_json(location(file), advised["settings"])
    pictures = {}
    for name, figure in plots.of_sweep(figures):
        figure.savefig(picture := io.BytesIO(), dpi=130)
        write_atomically(folder / f"{name}.png", picture.getvalue())
        pictures[name] = base64.b64encode(picture.getvalue()).decode()
    template = (importlib.resources.files(__package__) / "report.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    text = page.render(figures, pictures=pictures, threshold=THRESHOLD, tolerance=TOLERANCE)
    write_atomically(folder / "report.html", text.encode(errors="replace"))


def _table(results: list[Result]) -> str:
    """A row for each result, and one for each of its depths. No cell holds a user's text."""
    writer = csv.DictWriter(text := io.StringIO(), _COLUMNS, extrasaction="ignore")
    writer.writeheader()
    for result in results:
        names = {key: result[key] for key in _COLUMNS[:3]}
        for row in [result, *result.get("by_depth", ())]:
            writer.writerow(
                names | row | dict(zip(("low", "high"), row["interval"] or (), strict=False))
            )
    return text.getvalue()
