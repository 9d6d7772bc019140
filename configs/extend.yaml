# Extends SmolLM2-135M from 8,192 to 32,768 tokens, on one node of eight accelerators.
# Export it with `ropewalk convert runs/extend DEST --to hf`; the config then states the scaling.
run_dir: runs/extend
init_from: HuggingFaceTB/SmolLM2-135M
rope: {type: yarn, factor: 4}
# A token sees only its own document, so these must be about as long as a row: books, repositories.
data: {train: data/long/train, valid: data/long/valid}
optimizer: {learning_rate: 2e-5}
train: {steps: 400, batch_size: 8, seq_len: 32768}
mesh: {data: 2, context: 4}
validation: {every: 100, batches: 2}
evaluate: {every: 100, tasks: [perplexity, passkey], lengths: [8192, 32768]}
