run_dir: run
data: {train: text.jsonl}
tokenizer: {vocab_size: 300}
model: {width: 8, layers: 1, heads: 2, ffn_width: 8}
optimizer: {type: muon, learning_rate: 0.05}
train: {steps: 4, batch_size: 2, seq_len: 16}
checkpoint: {every: 2}
dtype: float32
