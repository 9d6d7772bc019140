"""A plan, as people read it."""

from typing import Any

from rich.console import Console
from rich.table import Table

from llm.sharding import MeshConfig

_MEMORY = "state {state}, gradients and copies {copies}, kept activations {kept}, scratch {scratch}"


def show(figures: dict[str, Any]) -> None:
    f, best = figures, figures["best"]
    console = Console(markup=False, highlight=False, soft_wrap=True)
    facts = {
        "parameters": f"{f['parameters']:,} ({f['active_parameters']:,} active)",
        "tokens": f"{f['tokens']:,}, in batches of {f['batch_size']:,} x {f['seq_len']:,}",
        "FLOPs": f"{f['flops']:.3g} exactly, {f['flops_6nd']:.3g} as 6ND",
        "time": f"{f['accelerator_hours']:,.1f} accelerator-hours, or "
        f"{f['accelerator_hours'] / f['devices']:,.1f} hours on {f['devices']} x {f['hardware']}",
        "compute-optimal": f"{f['compute_optimal_tokens']:,} tokens, "
        f"{f['compute_optimal_accelerator_hours']:,.1f} accelerator-hours",
        "KV cache": f"{_size(f['kv_cache_bytes_per_token'])} a token, "
        f"{_size(f['kv_cache_bytes'])} a row",
        "memory": f"{_size(best['memory_bytes'])} of a device's {_size(f['device_memory_bytes'])}",
        "": _MEMORY.format_map({name: _size(n) for name, n in best["memory"].items()}),
    }
    if law := f.get("law"):
        reach = f"at {law['best']['beyond_runs']:.3g} times the FLOPs of its largest run"
        facts["loss"] = "; ".join([f"{law['loss']:.3g} by the law, {reach}", *law["doubts"]])
        facts["for these FLOPs"] = (
            "{parameters:,.0f} parameters and {tokens:,.0f} tokens would give {loss:.3g}"
        ).format_map(law["best"])
    for name, text in facts.items():
        console.print(f"{name:16}{text}")
    if f["ranking"]:
        console.print("", _ranking(f["ranking"]), soft_wrap=False)
        console.print(f"\nTraining chooses the first by itself. To fix it: {best['overrides']}")
        console.print("Times are rough estimates from the makers' figures.")
    else:
        console.print(f"\nNothing fits with room to spare. The leanest is {best['overrides']}")
        console.print("Add devices, or shorten train.seq_len.")
    if compiled := f.get("compiled"):
        verdict = "fits" if compiled["fits"] else "does not fit"
        console.print(f"\nCompiled: {_size(compiled['memory_bytes'])} a device, which {verdict}.")
        for each in compiled["collectives"]:
            axes = ", ".join(each["axes"])
            console.print(f"  {each['kind']} over {axes}: up to {each['largest']:,} values")


def _ranking(options: list[dict[str, Any]]) -> Table:
    table = Table("mesh", box=None, pad_edge=False)
    for name in ("micro", "remat", "memory", "step", "of peak"):
        table.add_column(name, justify="right", no_wrap=True)
    for each in options:
        table.add_row(
            str(MeshConfig(**each["mesh"])),
            str(each["micro_batch_size"]),
            each["remat"],
            _size(each["memory_bytes"]),
            f"{each['step_seconds']:.3g} s",
            f"{each['utilisation']:.0%}",
        )
    return table


def _size(count: float) -> str:
    power = min(3, max(1, (int(count).bit_length() - 1) // 10))
    return f"{count / 1024**power:,.1f}".removesuffix(".0") + f" {'KMG'[power - 1]}iB"
