# Llama 3 70B from scratch, with batches of 8M tokens. For 256 H100s or more; the mesh is chosen.
run_dir: runs/llama3-70b
data: {train: corpus/train, valid: corpus/valid}
tokenizer: meta-llama/Meta-Llama-3-70B
model:
  width: 8192
  layers: 80
  heads: 64
  kv_heads: 8
  ffn_width: 28672
  vocab_size: 128256
  tie_embeddings: false
  position: {theta: 500000}
objective: {z_loss: 1e-4}
optimizer: {type: adamw, learning_rate: 1.5e-4, schedule: cosine}
train: {steps: 170000, batch_size: 1024, seq_len: 8192}
checkpoint: {every: 250, keep_every: 10000}
