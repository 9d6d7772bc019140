"""The `ropewalk` model of lm-evaluation-harness. Importing this registers it."""

import collections
import json
from typing import Any, ClassVar

import numpy as np
from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs

from llm.data import chat
from llm.errors import UserError
from llm.evaluate.scoring import score
from llm.evaluate.windows import Window
from llm.inference.loading import load
from llm.inference.model import Model
from llm.model.rescaling import unscaled_length


@register_model("ropewalk")
class RopewalkLM(TemplateLM):
    preloaded: ClassVar[dict[str, Model]] = {}
    """By name, since the harness's command line can pass only text."""

    def __init__(
        self, pretrained: str | Model, max_length: int | None = None, **options: Any
    ) -> None:
        """`options` are those of `llm.load`. Longer inputs than `max_length` lose their start."""
        super().__init__()
        for chosen_by_us in ("batch_size", "max_batch_size", "device"):
            options.pop(chosen_by_us, None)
        if not isinstance(pretrained, Model):
            pretrained = self.preloaded.get(pretrained) or load(pretrained, **options)
        self.model = pretrained
        config, self._tokenizer = self.model.config, self.model.tokenizer
        factor = getattr(getattr(config.position, "scaling", None), "factor", 1)
        self.max_length = (
            max_length or max(config.max_length, int(factor * unscaled_length(config))) or 2048
        )

    @property
    def eot_token_id(self) -> int:
        if self._tokenizer.eos_id is None:
            raise UserError("the harness needs a tokenizer with an end token")
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        named = chat.special_tokens(self._tokenizer).get("bos_token")
        ids = [self._tokenizer.id_of(named) if named else None, *self._tokenizer.prefix]
        return next(n for n in [*ids, self.eot_token_id] if n is not None)

    @property
    def tokenizer_name(self) -> str:
        return self._tokenizer.fingerprint

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return chat.template_of(self._tokenizer) if chat_template else None

    def apply_chat_template(
        self, chat_history: chat.Messages, add_generation_prompt: bool = True
    ) -> str:
        text = chat.render(self._tokenizer, chat_history, add_generation_prompt)
        last = chat_history[-1]["content"].strip()  # otherwise that message is to be continued
        return text if add_generation_prompt else text[: text.rindex(last) + len(last)]

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        ids, start = self._tokenizer.encode_marked(string), self._tokenizer.prefix
        return ids if add_special_tokens is False or ids[: len(start)] == start else start + ids

    def _loglikelihood_tokens(self, requests: list[tuple], **_: Any) -> list[tuple[float, bool]]:
        windows = []
        for _names, context, continuation in requests:
            if len(continuation) > self.max_length:
                raise UserError(f"a continuation has more than max_length={self.max_length} tokens")
            ids = (context + continuation)[-self.max_length - 1 :]
            windows.append(Window(np.array(ids), len(ids) - len(continuation), whole=False))
        if not windows:
            return []
        scores = score(self.model, windows)
        return [
            (-float(n.sum()), best) for n, best in zip(scores.nats, scores.likeliest, strict=True)
        ]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        owners, parts = [], []
        for number, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for pair in utils.get_rolling_token_windows(
                ids, self.prefix_token_id, self.max_length, 1
            ):
                owners.append(number)
                parts.append((None, *utils.make_disjoint_window(pair)))
        scores = [value for value, _ in self._loglikelihood_tokens(parts)]
        return np.bincount(np.array(owners, int), scores, len(requests)).tolist()

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        alike, texts = collections.defaultdict(list), dict[int, str]()
        for number, request in enumerate(requests):
            alike[json.dumps(request.args[1], sort_keys=True)].append(number)
        for settings, numbers in alike.items():
            options = dict(normalize_gen_kwargs(json.loads(settings)))
            limit, stop, sampled = map(options.pop, ("max_gen_toks", "until", "do_sample"))
            options |= {} if sampled else {"temperature": 0}
            if limit >= self.max_length:
                raise UserError(f"{limit} new tokens leave no room in max_length={self.max_length}")
            prompts = [
                self.tok_encode(requests[n].args[0])[limit - self.max_length :] for n in numbers
            ]
            seed = int(np.random.randint(2**31))  # the harness seeds NumPy
            results = self.model.generate(
                prompts, max_new_tokens=limit, stop=list(filter(None, stop)), seed=seed, **options
            )
            texts |= {n: result.text for n, result in zip(numbers, results, strict=True)}
        return [texts[n] for n in range(len(requests))]
