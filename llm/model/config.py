"""What a model is (saved with its weights), and how it is run (never saved)."""

from typing import Annotated, Literal, Self

import pydantic

from llm.config import Config, Count
from llm.errors import UserError
from llm.ops.attention import Backend
from llm.ops.positions import Buckets, Position
from llm.ops.rope import Rope

type DType = Literal["auto", "float32", "bfloat16"]
Remat = Literal["none", "matmuls", "full"]
Size = Annotated[int, pydantic.Field(ge=0, le=1 << 24)]  # 0 stands for "left out"
_OfHeads = Annotated[int, pydantic.Field(ge=0, le=1 << 14)]


class Experts(Config):
    count: int = pydantic.Field(default=8, gt=0, le=4096)
    active: Count = 2
    """For each token. No token is dropped."""
    width: Size = 0
    """Of each expert. By default `ffn_width`."""
    shared_width: Size = 0
    """Of one more expert that every token passes, behind a sigmoid gate."""
    normalise: bool | None = None
    """Makes the chosen experts' weights sum to 1. By default not for one expert alone, whose
    router would then get no gradient."""
    dense_layers: tuple[int, ...] = ()
    """Those with a plain feed-forward, counted from 0."""
    balance_loss: pydantic.NonNegativeFloat = 0.01
    """Its weight. It is taken for each row and layer, so no mesh or micro-batch size changes it."""
    z_loss: pydantic.NonNegativeFloat = 0.001
    """The weight of the router's z-loss, which is taken in the same way."""


class ModelConfig(Config):
    """The architecture. The defaults give a Llama, and sizes left out follow from the width."""

    type: Literal["decoder", "encoder", "encoder_decoder"] = "decoder"
    width: int = pydantic.Field(default=384, gt=0, le=1 << 20)
    layers: int = pydantic.Field(default=6, gt=0, le=1024)
    encoder_layers: int = pydantic.Field(default=0, ge=0, le=1024)
    """Of an encoder-decoder, whose decoder has `layers`. By default as many."""
    vocab_size: Size = 0
    """Training fills in the tokenizer's size."""
    max_length: int = pydantic.Field(default=0, ge=0, lt=2**31)
    """The length that the model was trained at. Training fills in `train.seq_len`."""
    position: Position = Rope()
    dropout: float = pydantic.Field(default=0.0, ge=0, lt=1)
    """On the embeddings and on each sublayer's output, and never on attention's weights."""
    biases: tuple[Literal["qkv", "output", "ffn"], ...] = ()

    heads: _OfHeads = 0
    """By default as many as make heads of 64."""
    kv_heads: _OfHeads = 0
    """By default `heads`. Fewer give GQA, and 1 gives MQA."""
    head_size: _OfHeads = 0
    """By default `width / heads`."""
    qk_norm: bool = False
    """A norm on each head's queries and keys."""
    attention_scale: pydantic.NonNegativeFloat = 0.0
    """By default 1 / sqrt(head_size)."""
    attention_cap: pydantic.PositiveFloat | None = None
    """A soft cap on attention's logits: `cap * tanh(x / cap)`."""
    window: Count | None = None
    """The tokens that one sees, itself included; in an encoder, each way."""
    global_layers: tuple[int, ...] = ()
    """The layers to which `window` does not apply."""

    ffn_width: Size = 0
    """By default 8/3 of the width, rounded up to 64s; or 4 times the width if not gated."""
    activation: Literal["silu", "gelu", "gelu_tanh", "relu"] = "silu"
    gated: bool = True
    experts: Experts | None = None

    norm: Literal["rms", "rms_offset", "layer"] = "rms"
    """`rms_offset` multiplies by 1 + its weight."""
    norm_placement: Literal["pre", "post", "sandwich"] = "pre"
    """`sandwich` has one before and one after each sublayer."""
    norm_eps: pydantic.PositiveFloat = 1e-5
    residual_scale: pydantic.PositiveFloat = 1.0
    """Multiplies each sublayer's output."""

    tie_embeddings: bool = True
    embedding_scale: pydantic.PositiveFloat = 1.0
    embedding_norm: bool = False
    """A norm after the embeddings, as in BERT."""
    token_types: Size = 0
    """As in BERT. Every token is of the first type."""
    start_id: Size = 0
    """The first input of an encoder-decoder's decoder."""
    head: Literal["tokens", "transformed_tokens", "classes", "score", "none"] = "tokens"
    """`transformed_tokens` puts a dense layer and a norm before the logits, and a bias on them.
    `score` makes a decoder a reward model."""
    labels: tuple[str, ...] = ()
    """Classification sets these, `head` and `pooler` itself."""
    pooler: bool = False
    """A dense layer with tanh, before the classes."""
    logit_scale: pydantic.PositiveFloat = 1.0
    logit_cap: pydantic.PositiveFloat | None = None
    """A soft cap on the final logits."""

    @pydantic.model_validator(mode="after")
    def _complete(self) -> Self:
        """Fill in the sizes, and give each architecture one spelling."""
        heads = self.heads or max(1, self.width // (self.head_size or 64))
        if not self.head_size and self.width % heads:
            raise ValueError(
                f"width {self.width} does not divide into {heads} heads; change either, "
                "or set head_size"
            )
        head_size = self.head_size or self.width // heads
        ffn_width = self.ffn_width or (64 * -(-self.width // 24) if self.gated else 4 * self.width)
        if experts := self.experts:
            width, dense = experts.width or ffn_width, self._layers(experts.dense_layers)
            normalise = experts.active > 1 if experts.normalise is None else experts.normalise
            experts = experts.replace(width=width, dense_layers=dense, normalise=normalise)
            ffn_width = ffn_width if dense else width
        global_layers = self._layers(self.global_layers)
        windowed = self.window and len(global_layers) < self.layers
        two_stacks = self.type == "encoder_decoder"
        vars(self).update(
            encoder_layers=self.encoder_layers or (self.layers if two_stacks else 0),
            biases=tuple(sorted(set(self.biases))),
            heads=heads,
            kv_heads=self.kv_heads or heads,
            head_size=head_size,
            attention_scale=self.attention_scale or head_size**-0.5,
            window=self.window if windowed else None,
            global_layers=global_layers if windowed else (),
            ffn_width=ffn_width,
            experts=experts,
        )
        self._check()
        return self

    def _layers(self, indices: tuple[int, ...]) -> tuple[int, ...]:
        if wrong := [index for index in indices if not 0 <= index < self.layers]:
            raise ValueError(f"there is no layer {wrong[0]}; they are 0 to {self.layers - 1}")
        return tuple(sorted(set(indices)))

    def _check(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(
                f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})"
            )
        if isinstance(self.position, Rope):
            self.position.check(self.head_size)
        if (
            isinstance(self.position, Buckets)
            and self.position.max_distance <= self.position.count // 2
        ):
            raise ValueError("position.max_distance must be more than half of position.count")
        if self.encoder_layers and self.type != "encoder_decoder":
            raise ValueError("encoder_layers is for type encoder_decoder; use layers")
        if self.experts and self.experts.active > self.experts.count:
            raise ValueError("experts.active cannot be more than experts.count")
        if self.experts and "ffn" in self.biases:
            raise ValueError("experts have no biases; remove ffn from biases")
        if (self.head == "classes") != (len(self.labels) > 1):
            raise ValueError("head: classes goes with two or more labels")
        if len(set(self.labels)) < len(self.labels):
            raise ValueError("a label is listed twice")
        if self.head in ("classes", "none") and self.type != "encoder":
            raise ValueError(f"head: {self.head} is for encoders")
        if self.head == "score" and not (self.type == "decoder" and self.tie_embeddings):
            raise ValueError("head: score is for decoders, and has no table to untie")
        if 0 < self.vocab_size <= self.start_id:
            raise ValueError(f"start_id {self.start_id} is outside the vocabulary")

    @property
    def outputs(self) -> int:
        """The logits of one token."""
        return 1 if self.head == "score" else len(self.labels) or self.vocab_size

    @property
    def follows_length(self) -> bool:
        """Whether a sequence's final length changes how its tokens are rotated."""
        position = self.position
        return isinstance(position, Rope) and position.spectrum(self.head_size).follows_length

    @property
    def can_share_prompts(self) -> bool:
        """Whether a reply means the same when other replies lie between it and its prompt."""
        by_distance = self.window or self.position.type in ("alibi", "buckets")
        return not (by_distance or self.follows_length)

    def check_length(self, length: int) -> None:
        """JAX would clamp a position past the table, and go on without a word."""
        if self.position.type == "learned" and length > self.max_length:
            raise UserError(
                f"this model has learned {self.max_length} positions, so it cannot read {length} "
                "tokens; shorten the sequence"
            )


class Execution(Config):
    """None of these changes the parameters' layout, or the results beyond rounding."""

    dtype: Literal["float32", "bfloat16"] = "float32"
    attention: Backend = "auto"
    cache: Literal["int8", "int4"] | None = None
    """Of keys and values, if they are quantized."""
    scan: bool = False
    remat: Remat = "none"
