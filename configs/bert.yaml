# A small BERT, trained to fill in masked tokens.
run_dir: runs/bert
data: {train: corpus/train, valid: corpus/valid}
objective: masked_lm
tokenizer: {vocab_size: 4096}
model:
  type: encoder
  width: 128
  layers: 4
  heads: 4
  position: learned
  token_types: 2
  embedding_norm: true
  norm: layer
  norm_placement: post
  activation: gelu
  gated: false
  biases: [qkv, output, ffn]
  head: transformed_tokens
optimizer: {learning_rate: 2e-3}
# Short rows: the loss stalls until attention finds the neighbours, and longer ones stall longer.
train: {steps: 2000, batch_size: 64, seq_len: 32}
