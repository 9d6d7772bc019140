# A small T5 1.1, trained to restore hidden spans.
run_dir: runs/t5
data: {train: corpus/train, valid: corpus/valid}
objective: span_corruption
tokenizer: {vocab_size: 4096}
model:
  type: encoder_decoder
  width: 128
  layers: 3
  heads: 4
  position: buckets
  attention_scale: 1
  activation: gelu_tanh
  tie_embeddings: false
optimizer: {learning_rate: 3e-3}
train: {steps: 1000, batch_size: 32, seq_len: 128}
