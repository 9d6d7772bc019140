"""The bytes on one device at the peak of a training step.

A step has two peaks: in the loss, and in the backward pass through the layers. The counts follow
the code of the step, and `tools/check_planner.py` compares them with the compiler's.
"""

import math
from typing import NamedTuple

import jax

from llm.ops.cross_entropy import ACCELERATOR_CHUNK
from llm.ops.dispatch import ROUND_SHARE
from llm.planning.work import Portion
from llm.sharding import ACTIVATION_RULES, STATE_RULES, WEIGHT_RULES


class Memory(NamedTuple):
    state: int
    """Master weights and the optimizer's moments."""
    copies: int
    """Gradients, and weights that are gathered, stacked or rounded."""
    kept: int
    """Activations that wait for the backward pass."""
    scratch: int
    """For one layer, or for the loss."""

    @property
    def total(self) -> int:
        return sum(self)


def estimate(portion: Portion) -> Memory:
    (model, _, row, size, muon, adapter, spare), strategy = portion.work, portion.strategy
    state = portion.values(STATE_RULES, lambda w, _: 8 if muon and w.kind == "matrix" else 12)
    weights = 4 * portion.values(WEIGHT_RULES)
    layered = 4 * portion.values(WEIGHT_RULES, lambda _, layered: layered)
    one_layer = portion.values(ACTIVATION_RULES, lambda _, layered: layered) / portion.layers
    outputs = portion.part("V", model.outputs)
    table, accumulating = outputs * model.width, portion.micro_batches > 1
    gathers = weights < 4 * portion.values(ACTIVATION_RULES)

    copies = weights * accumulating + layered * strategy.scan
    if strategy.mesh.data > 1:  # gathered weights, which a scan's only pass can stack in place
        copies += weights - layered * (strategy.scan and not accumulating)
    copies += spare * size * weights / 4
    if adapter:
        frozen = {None: size, "int8": 8.5 / 8, "int4": 4.5 / 8}[adapter.quantize] / 4
        trained = sum(math.prod(w.shape) for w in jax.tree.leaves(adapter.trained_layout(model)))
        state, copies = frozen * weights + 12 * trained / strategy.mesh.size, 8 * trained
        copies, weights, gathers = copies + frozen * layered * strategy.scan, 0, False
    per_token = _Layer(portion)
    kept = portion.layers * portion.tokens * per_token.kept
    targets = strategy.micro_batch_size * portion.part("T", row.targets)
    chunk = targets / -(-targets // ACCELERATOR_CHUNK)
    loss = table * (size + 4) + chunk * outputs * (4 + size) + 2 * targets * model.width * size
    layer = portion.tokens * per_token.scratch + one_layer * (size + 4 * gathers)
    gradients = weights if strategy.scan else 0
    peaks = [
        (copies, kept, loss),
        (copies + gradients, kept, layer + 4 * table),
        (copies + weights * (not accumulating), 0, 4 * table),
    ]
    return Memory(*map(round, (state, *max(peaks, key=sum))))


class _Layer:
    """Bytes for one token in one layer."""

    def __init__(self, portion: Portion) -> None:
        model, size, remat = portion.work.model, portion.work.value_bytes, portion.strategy.remat
        width, matrices = model.width, 1 + model.gated
        queries = portion.part("N", model.heads) * model.head_size
        keys = 2 * portion.part("K", model.kv_heads) * model.head_size
        attentions = 1 + (model.type == "encoder_decoder") * model.layers / portion.layers
        hidden: float = portion.part("F", model.ffn_width)
        routed = kept_hidden = 0.0
        if experts := model.experts:
            copies = experts.active * (ROUND_SHARE if portion.strategy.mesh.expert > 1 else 1)
            hidden = copies * portion.part("F", experts.width)
            routed, kept_hidden = 2 * copies * width, portion.part("F", experts.shared_width)
        if not experts or portion.strategy.mesh.expert == 1:
            kept_hidden += hidden
        products = 2 * width + attentions * (queries + keys) + matrices * kept_hidden
        every = products + attentions * queries
        if not portion.strategy.scan:  # XLA stores the values between products too
            every += 4 * width + 2 * kept_hidden + routed
        self.kept = size * {"full": width, "matmuls": products, "none": every}[remat]
        self.scratch = size * (
            4 * width + 4 * queries + keys + 2 * routed + (2 * matrices) * hidden
        )
