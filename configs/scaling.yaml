# For `ropewalk scaling sweep`, which sets the width, the layers and the steps. See docs/scaling.md.
run_dir: runs/scaling
data: {train: corpus/train, valid: corpus/valid}
tokenizer: {vocab_size: 512}
model: {head_size: 16}
train: {batch_size: 16, seq_len: 128}
validation: {every: 100000, batches: 64}
checkpoint: {every: 5000}
