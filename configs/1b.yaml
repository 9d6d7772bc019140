# About 1B parameters, for one or more GPUs, on a weighted mixture with an existing tokenizer.
run_dir: runs/1b
data:
  train:
    - {path: corpus/web/*.parquet, weight: 0.8}
    - {path: corpus/code/*.jsonl.zst, weight: 0.2, text_field: content}
  valid: corpus/valid
tokenizer: corpus/tokenizer.json
model: {width: 2048, layers: 20, heads: 16, kv_heads: 4, ffn_width: 7168, qk_norm: true}
objective: {z_loss: 1e-4}
optimizer: {type: adamw, learning_rate: 6e-4}
train: {steps: 50000, batch_size: 128, seq_len: 4096}
checkpoint: {every: 1000, keep_every: 10000}
