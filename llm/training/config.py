"""The run file."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self

import pydantic

from llm.checkpoint.series import CheckpointConfig
from llm.config import Config, Count, Seed
from llm.data.config import DataConfig, TokenizerConfig, TokenizerOrPath
from llm.model.config import DType, ModelConfig
from llm.model.lora import Lora
from llm.model.rescaling import Rescaling
from llm.objectives.kinds import Objective
from llm.objectives.policy import Policy
from llm.objectives.supervised import LanguageModel
from llm.ops.attention import Backend
from llm.sharding import MeshConfig
from llm.training import recipe
from llm.training.evaluation import EvaluationConfig
from llm.training.optimizer import Muon, Optimizer


class TrainConfig(Config):
    steps: Count = 1000
    batch_size: Count = 8
    """Rows in one step, over all devices."""
    seq_len: int = pydantic.Field(default=512, gt=0, le=1 << 24)
    """Tokens in a row."""
    micro_batch_size: Count | None = None
    """Rows that one device takes at a time. By default the planner's choice; on a CPU about 512
    tokens, or 256 for each expert."""
    skip_batches: tuple[tuple[Count, Count], ...] = ()
    """Ranges [first, last] of batches that are never trained on. Batches are counted from 1."""

    @pydantic.field_validator("skip_batches")
    @classmethod
    def _in_order(cls, ranges: tuple[tuple[int, int], ...]) -> tuple[tuple[int, int], ...]:
        end = 0
        for first, last in sorted(ranges):
            if not end < first <= last:
                raise ValueError("ranges are [first, last], and may not overlap")
            end = last
        return tuple(sorted(ranges))

    def batch_of(self, step: int) -> int:
        batch = step
        for first, last in self.skip_batches:
            if batch >= first:
                batch += last - first + 1
        return batch


class ValidationConfig(Config):
    every: Count = 250
    """The last step is always validated."""
    batches: Count | None = 16
    """Spread evenly over the validation data; `null` takes all of it."""


class RunConfig(Config):
    run_dir: str = pydantic.Field(min_length=1)
    """Gets the checkpoints and metrics. A run that is there is resumed."""
    data: DataConfig
    init_from: str | None = None
    """Any MODEL. It brings the tokenizer too; only `model.dropout` can be set beside it."""
    rope: Rescaling | None = None
    """Replaces the scaling of the model that `init_from` brings."""
    model: ModelConfig = ModelConfig()
    tokenizer: TokenizerOrPath = TokenizerConfig()
    objective: Objective = LanguageModel()
    lora: Lora | None = None
    """Trains adapters, and leaves the weights of `init_from` as they are."""
    optimizer: Optimizer = Muon()
    """With `init_from` the default is `adamw`."""
    train: TrainConfig = TrainConfig()
    validation: ValidationConfig = ValidationConfig()
    evaluate: EvaluationConfig | None = None
    """Long-context evaluations of the weights so far."""
    checkpoint: CheckpointConfig = CheckpointConfig()
    seed: Seed = 0
    """Of the initial weights, the order of the data, masking, dropout and rollouts."""

    mesh: MeshConfig | None = None
    """By default the planner's choice."""
    dtype: DType = "auto"
    """`auto` is bfloat16 where that is native. Master weights and optimizer state are float32."""
    attention: Backend = "auto"
    """`auto` is the fastest back end that applies."""
    scan: Literal["auto"] | bool = "auto"
    """Loops over the layers. `auto` does on accelerators, except for up to 16 layers with whole
    weights and no `remat`."""
    remat: Literal["auto", "none", "matmuls", "full"] = "auto"
    """`auto` is the planner's choice. `matmuls` keeps the products, and repeats attention."""
    profile: bool = False
    """Traces steps 3 to 5 of this start into `run_dir/profile`, for XProf or Perfetto."""

    @pydantic.model_validator(mode="after")
    def _one_starting_point(self) -> Self:
        plain = ModelConfig(dropout=self.model.dropout), TokenizerConfig()
        if self.init_from and (self.model, self.tokenizer) != plain:
            raise ValueError("init_from brings its own model and tokenizer; set only model.dropout")
        if self.rope and not self.init_from:
            raise ValueError("rope goes with init_from; a new model takes model.position.scaling")
        if self.lora and not self.init_from:
            raise ValueError("lora adapts a trained model; name it in init_from")
        return self

    @pydantic.model_validator(mode="after")
    def _suits_the_objective(self) -> Self:
        objective, train = self.objective, self.train
        if getattr(objective, "valid_fraction", 0) and self.data.valid:
            raise ValueError("give either data.valid or objective.valid_fraction")
        if isinstance(objective, Policy):
            if "batch_size" not in train.model_fields_set:  # 8 replies would be one group
                size = objective.group_size * max(8, 64 // objective.group_size)
                vars(self).update(train=(train := train.model_copy(update={"batch_size": size})))
            if train.batch_size % objective.group_size:
                raise ValueError(
                    f"train.batch_size ({train.batch_size}) counts replies, so it must be a "
                    f"multiple of objective.group_size ({objective.group_size})"
                )
            if objective.max_new_tokens >= train.seq_len:
                raise ValueError(
                    f"train.seq_len ({train.seq_len}) must hold a prompt and "
                    f"objective.max_new_tokens ({objective.max_new_tokens})"
                )
        return self

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _with_recipe(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        given = values.get("optimizer", {}) if isinstance(values, Mapping) else None
        if untyped := isinstance(given, Mapping) and "type" not in given:
            kind = "adamw" if values.get("init_from") else "muon"
            values = {**values, "optimizer": {"type": kind, **(given or {})}}
        self = validate(values)
        if untyped:
            self.optimizer.model_fields_set.discard("type")
        if self.init_from:
            usual = recipe.for_fine_tuning(self.objective.learning_rates[bool(self.lora)])
        else:
            usual = recipe.for_muon(self.model) if self.optimizer.type == "muon" else {}
        vars(self).update(optimizer=recipe.filled(self.optimizer, usual))
        return self


def load_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> RunConfig:
    """Read a run file. Overrides are strings such as `train.steps=2000`."""
    return RunConfig.load(path, overrides)
