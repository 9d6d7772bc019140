# What `make demo` trains: 1.3M parameters on Python's help topics and standard library.
run_dir: runs/demo
data:
  train:
    - {path: runs/demo-text/help.jsonl, weight: 1}
    - {path: runs/demo-text/code.jsonl, weight: 1}
  valid: runs/demo-text/valid.jsonl
tokenizer: {vocab_size: 2048}
model: {width: 128, layers: 4, heads: 2, ffn_width: 512, qk_norm: true}
train: {steps: 600, batch_size: 32, seq_len: 128}
validation: {every: 150, batches: 4}
