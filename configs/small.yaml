# A 12.6M-parameter Llama-style model that trains on a laptop. Point `data` at your own text.
run_dir: runs/small
data:
  train: [corpus/train]
  valid: [corpus/valid]
tokenizer: {vocab_size: 8192}
model: {width: 384, layers: 6, heads: 6, kv_heads: 2, ffn_width: 1024}
train: {steps: 1200, batch_size: 8, seq_len: 512}
