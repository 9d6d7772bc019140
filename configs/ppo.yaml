# The model of sft.yaml learns to please the judge of reward.yaml, and to stay near itself.
run_dir: runs/ppo
init_from: runs/sft
data: {train: data/preference/politeness_pairs.jsonl}
objective:
  type: ppo
  rewards: [{type: model, path: runs/reward}]
  max_new_tokens: 32
  truncation_penalty: 1
  kl_coefficient: 0.1
  kl_limit: 15
  valid_fraction: 0.1
optimizer: {learning_rate: 2e-5}
train: {steps: 24, batch_size: 32, seq_len: 256}
validation: {every: 12}
