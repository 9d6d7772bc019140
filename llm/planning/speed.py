"""A rough time for one step, from the makers' figures alone. It serves for ranking."""

import math

from llm.accelerators import Accelerator
from llm.model.cost import attention_flops, training_flops
from llm.ops.dispatch import ROUND_SHARE
from llm.planning.work import Portion
from llm.sharding import ACTIVATION_RULES, WEIGHT_RULES, Axes

EFFICIENCY = 0.55
"""Of the peak, for large products with no communication."""
_HALF_SPEED_TOKENS = 256  # with so few, reading a weight takes as long as using it
_RING_SLOWDOWN = 1.3  # of attention, which a ring takes in pieces
_EXPOSED = 0.3  # of the transfers that can overlap with products


def step_seconds(portion: Portion, device: Accelerator) -> float:
    (model, rows, row, size, _, adapter, _), (mesh, _, remat, _) = portion.work, portion.strategy
    crossings = mesh.across(-(-mesh.size // device.island))

    def seconds(count: float, calls: float, axes: Axes, relayed: bool = True) -> float:
        """To exchange `count` bytes. A relayed exchange shares the slow links of its island."""
        members = math.prod(getattr(mesh, axis) for axis in axes)
        islands = math.prod(crossings[axis] for axis in axes)
        slow = device.slow * (members // islands if relayed else 1)
        rate = min(device.fast, slow) if islands > 1 else device.fast
        return (count / rate + calls * device.latency) * (1 - 1 / members)

    flops, attention = training_flops(model, row, bool(adapter)), attention_flops(model, row)
    if mesh.context > 1:
        flops, attention = flops + (_RING_SLOWDOWN - 1) * attention, _RING_SLOWDOWN * attention
    again = {"none": 0, "matmuls": attention, "full": flops}[remat] / 3
    efficiency = EFFICIENCY * portion.tokens / (portion.tokens + _HALF_SPEED_TOKENS)
    products = rows * (flops + again) / mesh.size / (device.flops * efficiency)

    passes = 3 if remat == "full" else 2
    moved = portion.micro_batches * (2 * size + 4 * (not adapter))  # two gathers, and a gradient
    dense = portion.values(ACTIVATION_RULES, lambda w, _: "E" not in w.dimensions)
    sparse = portion.values(ACTIVATION_RULES) - dense
    layers = portion.micro_batches * portion.layers
    visits, turns = layers * portion.tokens * size, mesh.context * (passes + 2)
    keys = 2 * portion.part("K", model.kv_heads) * model.head_size
    overlapping = (
        seconds(moved * dense, 15 * layers, WEIGHT_RULES["D"])
        + seconds(moved * sparse, 0, ("fsdp", "context"))
        + seconds(visits * keys * turns, layers * turns, ("context",), relayed=False)
    )
    blocking = seconds(8 * portion.values(WEIGHT_RULES) * (not adapter), 2, ("data",))
    blocking += seconds(4 * passes * visits * model.width, 2 * passes * layers, ("tensor",))
    if model.experts:
        routed = visits * model.experts.active * ROUND_SHARE * model.width
        blocking += seconds(6 * routed, 8 * layers, ("expert",), relayed=False)
    return max(products + _EXPOSED * overlapping, overlapping) + blocking
