# Llama 3 8B from scratch, with batches of 4M tokens. For 64 H100s or more; the mesh is chosen.
run_dir: runs/llama3-8b
data: {train: corpus/train, valid: corpus/valid}
tokenizer: meta-llama/Meta-Llama-3-8B
model:
  width: 4096
  layers: 32
  heads: 32
  kv_heads: 8
  ffn_width: 14336
  vocab_size: 128256
  tie_embeddings: false
  position: {theta: 500000}
objective: {z_loss: 1e-4}
optimizer: {type: adamw, learning_rate: 3e-4, schedule: cosine}
train: {steps: 40000, batch_size: 512, seq_len: 8192}
checkpoint: {every: 250, keep_every: 10000}
