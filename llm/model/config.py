"""What a model is (saved with its weights), and how it is run (never saved)."""

from typing import Annotated, Literal, Self

import pydantic

from llm.config import Config, Count
from llm.ops.attention import Backend
from llm.ops.rope import Rope

type DType = Literal["auto", "float32", "bfloat16"]
Size = Annotated[int, pydantic.Field(ge=0, lt=2**31)]  # 0 stands for "left out"


class ModelConfig(Config):
    """The architecture. Sizes that are left out follow from the width."""

    width: Count = 384
    layers: int = pydantic.Field(default=6, gt=0, le=1024)
    heads: Size = 0
    kv_heads: Size = 0
    head_size: Size = 0
    ffn_width: Size = 0
    vocab_size: Size = 0
    """Training fills in the tokenizer's size."""
    max_length: Size = 0
    """The length that the model was trained at. Training fills in `train.seq_len`."""
    position: Rope = Rope()
    qk_norm: bool = False
    tie_embeddings: bool = True
    norm_eps: pydantic.PositiveFloat = 1e-5

    @pydantic.model_validator(mode="after")
    def _complete(self) -> Self:
        heads = self.heads or max(1, self.width // (self.head_size or 64))
        if not self.head_size and self.width % heads:
            raise ValueError(
                f"width {self.width} does not divide into {heads} heads; change either, "
                "or set head_size"
            )
        vars(self).update(
            heads=heads,
            kv_heads=self.kv_heads or heads,
            head_size=self.head_size or self.width // heads,
            ffn_width=self.ffn_width or 64 * -(-self.width * 8 // (3 * 64)),
        )
        if heads % self.kv_heads:
            raise ValueError(f"heads ({heads}) must be a multiple of kv_heads ({self.kv_heads})")
        if self.head_size % 2:
            raise ValueError(f"RoPE needs an even head_size, not {self.head_size}")
        return self

    @property
    def matrix_parameters(self) -> int:
        """The weights that multiply every token: all but the norms and an untied embedding."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.width * (self.layers * (attention + 3 * self.ffn_width) + self.vocab_size)

    def training_flops(self, length: int) -> int:
        """For one token in a row of `length`. Causal attention counts as half of the square."""
        return 6 * (self.matrix_parameters + self.layers * self.heads * self.head_size * length)


class Execution(Config):
    """None of these changes the parameters' layout, or the results beyond rounding."""

    dtype: Literal["float32", "bfloat16"] = "float32"
    attention: Backend = "auto"
    scan: bool = False
    remat: Literal["none", "matmuls", "full"] = "none"
