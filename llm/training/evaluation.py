"""Long-context evaluations of the weights as they are trained."""

import jax

from llm.config import Count
from llm.data.tokenizer import Tokenizer
from llm.evaluate.suite import Suite, Trial
from llm.inference.model import Model
from llm.model.config import Execution
from llm.model.transformer import Transformer, layout_of
from llm.model.weights import Params
from llm.sharding import WEIGHT_RULES, place


class EvaluationConfig(Suite):
    """Perplexity reads `data.valid`, unless `text` is given."""

    every: Count = 250
    """The last step is always evaluated."""


def for_inference(model: Transformer, params: Params, tokenizer: Tokenizer) -> Model:
    """On the current mesh."""
    plain = Execution(dtype=model.execution.dtype, attention=model.execution.attention)
    transformer = Transformer(model.config, plain)
    return Model(transformer, _rounded(transformer, params), tokenizer, jax.sharding.get_mesh())


def evaluate(trials: list[Trial], model: Model) -> dict[str, float]:
    row = {}
    for trial in trials:
        result = trial.run(model, trial.inputs())  # type: ignore[arg-type]
        name, key = (trial.name, "score") if "score" in result else ("loss", "loss")
        row[f"eval_{name}_{trial.length}"] = result[key]
    return row


@jax.jit(static_argnums=0)
def _rounded(model: Transformer, params: Params) -> Params:
    dtype = model.execution.dtype
    return jax.tree.map(
        lambda x, w: place(x.astype(w.dtype(dtype)), w.spec(WEIGHT_RULES)),
        params,
        layout_of(model.config),
    )
