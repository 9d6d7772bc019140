"""Every objective that a run file can name."""

from typing import Annotated

import pydantic

from llm.config import default_type
from llm.objectives import policy, preference, supervised

Objective = Annotated[
    supervised.LanguageModel
    | supervised.MaskedLanguageModel
    | supervised.SpanCorruption
    | supervised.SequenceToSequence
    | supervised.Classification
    | supervised.Sft
    | preference.Dpo
    | preference.RewardModel
    | policy.Grpo
    | policy.Ppo,
    pydantic.Field(discriminator="type"),
    default_type("language_model"),
]
