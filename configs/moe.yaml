# A small mixture of experts. Each token takes 2 of 8 in each layer.
run_dir: runs/moe
data: {train: corpus/train, valid: corpus/valid}
tokenizer: {vocab_size: 4096}
model:
  width: 128
  layers: 4
  experts: {count: 8, active: 2, width: 128}
train: {steps: 500, batch_size: 16, seq_len: 256}
