# Mixtral 8x7B from scratch, with batches of 4M tokens. For 128 H100s or more; the mesh is chosen.
run_dir: runs/mixtral-8x7b
data: {train: corpus/train, valid: corpus/valid}
tokenizer: mistralai/Mixtral-8x7B-v0.1
model:
  width: 4096
  layers: 32
  heads: 32
  kv_heads: 8
  ffn_width: 14336
  vocab_size: 32000
  tie_embeddings: false
  position: {theta: 1000000}
  experts: {count: 8, active: 2}
objective: {z_loss: 1e-4}
optimizer: {type: adamw, learning_rate: 3e-4, schedule: cosine}
train: {steps: 62000, batch_size: 1024, seq_len: 4096}
checkpoint: {every: 250, keep_every: 10000}
