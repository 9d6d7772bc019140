run_dir: run
init_from: ../converted
data: {train: pairs.jsonl}
objective: dpo
lora: {rank: 2, quantize: int8}
optimizer: {learning_rate: 1e-2}
train: {steps: 4, batch_size: 1, seq_len: 32}
checkpoint: {every: 2}
dtype: float32
