# A small model learns sums from a checker alone. `python tools/arithmetic.py data/sums.jsonl` writes them.
run_dir: runs/grpo
init_from: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: data/sums.jsonl}
objective: {type: grpo, rewards: [number], group_size: 8, max_new_tokens: 24, valid_fraction: 0.1}
optimizer: {learning_rate: 1e-5}
train: {steps: 40, batch_size: 64, seq_len: 256}
validation: {every: 20, batches: 4}
