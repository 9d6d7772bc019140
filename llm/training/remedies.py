"""Says which settings to change when a job runs out of memory."""

import contextlib
from collections.abc import Iterator

import jax

from llm import hardware
from llm.errors import UserError
from llm.planning import memory
from llm.planning.search import Wishes, rank
from llm.planning.work import Portion, Strategy
from llm.training.config import RunConfig
from llm.training.execution import Plan, suited, wishes_of, work_of


@contextlib.contextmanager
def advice_on_memory(config: RunConfig, plan: Plan) -> Iterator[None]:
    """Turns running out of memory into the settings that need less."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        if not (isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)):
            raise
        cause = str(error).partition("\n")[0][:200]
        raise UserError(
            f"out of memory with {plan.strategy} ({cause}). {_remedy(config, plan)}"
        ) from None


def _remedy(config: RunConfig, plan: Plan) -> str:
    model = plan.trainer.model
    work = work_of(config, model.config, model.execution.dtype, plan.trainer.adapter)
    used = memory.estimate(Portion(work, plan.strategy)).total
    # A CPU's lanes are not the user's to choose.
    mesh = plan.strategy.mesh if hardware.cpu_lanes() else None
    wishes = suited(Wishes(mesh, ring=wishes_of(config).ring), work.model)
    options = rank(work, plan.device, plan.mesh.size, wishes)
    leanest = min(option.memory.total for option in options)
    if leanest >= used:
        return "Shorten train.seq_len, shrink the model, add devices, or end what else uses them"
    best = next(option for option in options if option.memory.total <= max(0.75 * used, leanest))
    settings = " ".join(overrides(best.strategy)[bool(mesh) :])
    return f"Try {settings}, which needs about {best.memory.total / used:.0%} as much"


def overrides(strategy: Strategy) -> list[str]:
    """What asks for this strategy on a command line. The mesh comes first."""
    sizes = ", ".join(f"{axis}: {size}" for axis, size in strategy.mesh if size > 1)
    return [
        f"'mesh={{{sizes}}}'",
        f"train.micro_batch_size={strategy.micro_batch_size}",
        f"remat={strategy.remat}",
        f"scan={str(strategy.scan).lower()}",
    ]
