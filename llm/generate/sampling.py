"""From logits to the distribution that is sampled."""

import jax
import jax.numpy as jnp
import pydantic
from jaxtyping import Array, Float

from llm.config import Config, Count


class Sampling(Config):
    temperature: pydantic.NonNegativeFloat = 1.0
    """0 always takes the likeliest token."""
    top_k: Count | None = None
    top_p: float = pydantic.Field(default=1.0, gt=0, le=1)

    def log_probabilities(self, logits: Float[Array, "... V"]) -> Float[Array, "... V"]:
        """Temperature, then top-k, then top-p. Tokens that tie with the last one kept are kept."""
        size = logits.shape[-1]
        if self.temperature < 1e-30:  # float32 could not divide by it
            return jnp.where(jnp.arange(size) == logits.argmax(-1, keepdims=True), 0.0, -jnp.inf)
        logits = (logits - logits.max(-1, keepdims=True)) / self.temperature
        if self.top_k or self.top_p < 1:
            best = jax.lax.top_k(logits, min(self.top_k or size, size))[0]
            if self.top_p < 1:
                probabilities = jax.nn.softmax(best)
                before = probabilities.cumsum(-1) - probabilities
                best = jnp.where(before < self.top_p, best, jnp.inf)
            logits = jnp.where(logits >= best.min(-1, keepdims=True), logits, -jnp.inf)
        return jax.nn.log_softmax(logits)
