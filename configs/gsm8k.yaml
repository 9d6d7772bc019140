# GRPO on GSM8K's train.jsonl and test.jsonl, sized for 8 H100s.
run_dir: runs/gsm8k
init_from: Qwen/Qwen2.5-7B-Instruct
data: {train: data/gsm8k/train*.jsonl, valid: data/gsm8k/test.jsonl}
objective:
  type: grpo
  system: Reason step by step. End with a line that holds "#### " and the final number.
  rewards:
    - number
    - {type: pattern, name: format, pattern: '#### -?[\d,.]+\s*$', weight: 0.1}
  group_size: 8
  max_new_tokens: 512
  kl_coefficient: 0.01
optimizer: {learning_rate: 1e-6}
train: {steps: 300, batch_size: 512, seq_len: 4096}
validation: {every: 25}
checkpoint: {every: 25}
