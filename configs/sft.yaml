# A base model learns to answer. docs/post-training.md says where the data comes from.
run_dir: runs/sft
init_from: HuggingFaceTB/SmolLM2-135M
data: {train: data/sft}
objective: {type: sft, valid_fraction: 0.1}
optimizer: {learning_rate: 1e-4}
train: {steps: 50, batch_size: 8, seq_len: 512}
validation: {every: 25}
