"""What TRL and PEFT compute. Run it in the peers' torch environment.

`losses DIR` writes fixed rows, and each stage's loss and gradients on them, as the tests'
references. TRL has no PPO, so that one is written out here on padded tensors.
`adapter BASE ADAPTER CLASS OUT` saves the logits of a base model under an adapter.
`chat FOLDER TEXT` prints the greedy reply's ids. `score FOLDER TEXT REPLY` prints a reward.
"""

import json
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import peft
import tokenizers
import torch
import transformers
import trl

LLAMA = Path(__file__).parents[2] / "tests/checkpoint/references/llama"
TEMPLATE = (
    "w1{% for m in messages %} {{ {'user': 'w3', 'assistant': 'w4'}[m.role] }} "
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }} {{ eos_token }}"
    "{% endgeneration %}{% else %}{{ m.content }} {{ eos_token }}{% endif %}"
    "{% endfor %}{{ ' w4 ' if add_generation_prompt }}"
)
# The reference is the stored model. The policy that sampled, and the present one, are multiples.
OLD, NOW, TEMPERATURE = 1.05, 1.2, 0.7
HEAD = torch.linspace(-0.5, 0.4, 16)[None]
draw = random.Random(0)


def words(least: int = 1, most: int = 6) -> str:
    return " ".join(f"w{draw.randrange(6, 40)}" for _ in range(draw.randint(least, most)))


def turn(role: str) -> dict:
    return {"role": role, "content": words()}


def tokenizer() -> Any:
    vocabulary = {f"w{n}": n for n in range(40) if n != 2} | {"</s>": 2}
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    model.post_processor = tokenizers.processors.TemplateProcessing("w1 $A", None, [("w1", 1)])
    names = {"eos_token": "</s>", "pad_token": "w0", "chat_template": TEMPLATE}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=model, **names)


def model(scale: float, kind: Any = transformers.AutoModelForCausalLM, **settings: Any) -> Any:
    found = kind.from_pretrained(LLAMA, dtype=torch.float32, **settings)
    for weight in found.parameters():
        weight.data *= scale
    return found


def trainer(
    kind: Any, config: Any, policy: Any, rows: list[dict], more: Any = (), **settings: Any
) -> Any:
    usual = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    arguments = config(tempfile.mkdtemp(), **usual, **settings)
    data = datasets.Dataset.from_list(rows)
    return kind(
        policy, args=arguments, train_dataset=data, processing_class=tokenizer(), **dict(more)
    )


def on_all_rows(made: Any) -> torch.Tensor:
    made.model.train()
    return made.compute_loss(made.model, made.data_collator(list(made.train_dataset)))


def padded(rollouts: list[dict]) -> tuple:
    """Prompts end at one column, as in TRL."""

    def pad(name: str, side: str) -> Iterator:
        rows = [torch.tensor(each[name]) for each in rollouts]
        return (
            torch.nn.utils.rnn.pad_sequence(x, True, 0, side)
            for x in (rows, list(map(torch.ones_like, rows)))
        )

    return *pad("prompt", "left"), *pad("reply", "right")


def read(policy: Any, rollouts: list[dict]) -> Iterator:
    """Log-probabilities and last hidden states at the replies' tokens, one reply at a time."""
    found = [], []
    for each in rollouts:
        ids, span = (
            torch.tensor([each["prompt"] + each["reply"]]),
            slice(len(each["prompt"]) - 1, -1),
        )
        hidden = policy.model(ids).last_hidden_state[0, span]
        scores = (policy.lm_head(hidden) / TEMPERATURE).log_softmax(-1)
        found[0].append(scores[range(len(hidden)), each["reply"]])
        found[1].append(hidden)
    return (torch.nn.utils.rnn.pad_sequence(x, True) for x in found)


def grpo(policy: Any, rollouts: list[dict], rewards: torch.Tensor) -> torch.Tensor:
    settings = {"num_generations": 4, "beta": 0.3, "temperature": TEMPERATURE}
    more = {"reward_funcs": lambda **_: []}
    made = trainer(trl.GRPOTrainer, trl.GRPOConfig, policy, [{"prompt": "w7"}], more, **settings)
    names = "prompt_ids", "prompt_mask", "completion_ids", "completion_mask"
    inputs, groups = dict(zip(names, padded(rollouts), strict=True)), rewards.view(-1, 4)
    gaps = groups - groups.mean(1, keepdim=True)
    with torch.no_grad():
        inputs["old_per_token_logps"], _ = read(model(OLD), rollouts)
        inputs["ref_per_token_logps"], _ = read(model(1), rollouts)
    inputs["advantages"] = (gaps / (groups.std(1, keepdim=True) + 1e-4)).ravel()
    inputs["num_items_in_batch"] = inputs["completion_mask"].sum()
    made.model.eval()
    return made._compute_loss(made.model, inputs)


def ppo(policy: Any, rollouts: list[dict], rewards: torch.Tensor) -> torch.Tensor:
    mask = padded(rollouts)[3].bool()
    policy.value_head = torch.nn.Parameter(NOW * HEAD)
    with torch.no_grad():
        (old, hidden), (reference, _) = read(model(OLD), rollouts), read(model(1), rollouts)
        values, paid = (hidden @ (OLD * HEAD).T)[..., 0] * mask, -0.05 * (old - reference) * mask
        paid[range(len(mask)), mask.sum(1) - 1] += rewards
        deltas = paid + 0.9 * torch.nn.functional.pad(values[:, 1:], (0, 1)) - values
        places = torch.arange(mask.shape[1])
        gains = deltas @ ((0.9 * 0.95) ** (places[:, None] - places)).tril()
        returns = gains + values
        gains = (gains - gains[mask].mean()) / (gains[mask].var(correction=0) + 1e-8).sqrt()
    now, hidden = read(policy, rollouts)
    ratio, value = (now - old).exp(), (hidden @ policy.value_head.T)[..., 0]
    surrogate = torch.minimum(ratio * gains, ratio.clamp(0.8, 1.2) * gains)
    near = values + (value - values).clamp(-0.2, 0.2)
    error = torch.maximum((value - returns).square(), (near - returns).square())
    return (0.1 * error / 2 - surrogate)[mask].mean()


def losses(folder: str) -> None:
    folder = Path(folder)
    tokenizer().save_pretrained(folder)
    chats = [{"messages": [turn(r) for r in ("user", "assistant") * n]} for n in (1, 2, 1, 3, 1)]
    pairs = [
        {"prompt": [turn("user")], "chosen": [turn("assistant")], "rejected": [turn("assistant")]}
        for _ in range(6)
    ]
    rollouts = [
        {"prompt": prompt, "reply": [*draw.choices(range(3, 40), k=draw.randint(0, 6)), 2]}
        for prompt in ([1, 3, 9, 2, 4], [1, 3, 30, 8, 17, 2, 4])
        for _ in range(4)
    ]
    rewards = [round(draw.uniform(-1, 2), 2) for _ in rollouts]
    rows = {"sft": chats, "pairs": pairs, "rollouts": rollouts, "rewards": rewards}
    (folder / "rows.json").write_text(json.dumps(rows) + "\n")
    judge = model(NOW, transformers.AutoModelForSequenceClassification, num_labels=1)
    judge.score.weight.data = HEAD.clone()
    stages = {
        "sft": lambda m: on_all_rows(
            trainer(trl.SFTTrainer, trl.SFTConfig, m, chats, assistant_only_loss=True)
        ),
        "dpo": lambda m: on_all_rows(
            trainer(trl.DPOTrainer, trl.DPOConfig, m, pairs, {"ref_model": model(1)}, beta=0.3)
        ),
        "reward_model": lambda m: on_all_rows(
            trainer(trl.RewardTrainer, trl.RewardConfig, m, pairs, center_rewards_coefficient=0.01)
        ),
        "grpo": lambda m: grpo(m, rollouts, torch.tensor(rewards)),
        "ppo": lambda m: ppo(m, rollouts, torch.tensor(rewards)),
    }
    for name, stage in stages.items():
        loss = stage(policy := judge if name == "reward_model" else model(NOW))
        loss.backward()
        gradients = {key: weight.grad.numpy() for key, weight in policy.named_parameters()}
        np.savez_compressed(folder / f"{name}.npz", loss=loss.item(), **gradients)


def adapter(base: str, folder: str, kind: Any, output: str) -> None:
    labels = {"num_labels": 1} if kind.endswith("Classification") else {}
    found = getattr(transformers, kind).from_pretrained(base, dtype=torch.float32, **labels)
    ids = torch.tensor([[5, 9, 30, 7, 12, 8]])
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if "Seq2Seq" in kind else {})
    np.save(output, peft.PeftModel.from_pretrained(found, folder)(**inputs).logits.detach())


def in_template(folder: str, *texts: str) -> torch.Tensor:
    roles = zip(("user", "assistant"), texts, strict=False)
    return transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": role, "content": text} for role, text in roles],
        add_generation_prompt=len(texts) == 1,
        return_tensors="pt",
    )["input_ids"]


def chat(folder: str, text: str) -> None:
    found, ids = (
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        in_template(folder, text),
    )
    print(found.generate(ids, max_new_tokens=20, do_sample=False)[0, ids.shape[1] :].tolist())


def score(folder: str, *texts: str) -> None:
    found = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    print(found(in_template(folder, *texts)).logits.item())


if __name__ == "__main__":
    {f.__name__: f for f in (losses, adapter, chat, score)}[sys.argv[1]](*sys.argv[2:])
