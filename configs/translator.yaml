# The Transformer of 2017, made small, as a translator. Each line is: source, a tab, target.
run_dir: runs/translator
data: {train: pairs/train.tsv, valid: pairs/valid.tsv}
objective: seq2seq
tokenizer: {vocab_size: 4096}
model:
  type: encoder_decoder
  width: 256
  layers: 3
  heads: 4
  position: sinusoidal
  embedding_scale: 16  # the square root of the width
  norm: layer
  norm_placement: post
  activation: relu
  gated: false
  biases: [ffn]
  dropout: 0.1
optimizer: {learning_rate: 3e-3, schedule: {decay_fraction: 0.6}}
train: {steps: 1200, batch_size: 32, seq_len: 128}
