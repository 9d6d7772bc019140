"""Long-context evaluations of the weights as they are trained."""

import jax

from llm import hardware
from llm.config import Count
from llm.data.tokenizer import Tokenizer
from llm.evaluate.suite import Suite, Trial
from llm.inference.model import Model
from llm.model.config import Execution
from llm.model.transformer import Transformer
from llm.model.weights import Params


class EvaluationConfig(Suite):
    """Perplexity reads `data.valid`, unless `text` is given."""

    every: Count = 250
    """The last step is always evaluated."""


def for_inference(model: Transformer, running: Params, tokenizer: Tokenizer) -> Model:
    """On the current mesh. A CPU's lanes would each read all weights, so one stands for all."""
    plain = Execution(dtype=model.execution.dtype, attention=model.execution.attention)
    mesh = None if hardware.cpu_lanes() else jax.sharding.get_mesh()
    params = running if mesh else jax.tree.map(lambda x: x.addressable_data(0), running)
    return Model(Transformer(model.config, plain), params, tokenizer, mesh)


def evaluate(trials: list[Trial], model: Model) -> dict[str, float]:
    row = {}
    for trial in trials:
        result = trial.run(model, trial.inputs())  # type: ignore[arg-type]
        name, key = (trial.name, "score") if "score" in result else ("loss", "loss")
        row[f"eval_{name}_{trial.length}"] = result[key]
    return row
