# The model of sft.yaml learns to prefer the chosen replies.
run_dir: runs/dpo
init_from: runs/sft
data: {train: data/preference/politeness_pairs.jsonl}
objective: {type: dpo, beta: 0.2, valid_fraction: 0.1}
optimizer: {learning_rate: 1e-5}
train: {steps: 24, batch_size: 4, seq_len: 256}
validation: {every: 12}
