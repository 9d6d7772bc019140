# The model of sft.yaml becomes a judge of replies, for ppo.yaml.
run_dir: runs/reward
init_from: runs/sft
data: {train: data/preference/politeness_pairs.jsonl}
objective: {type: reward_model, valid_fraction: 0.1}
optimizer: {learning_rate: 1e-4}
train: {steps: 32, batch_size: 4, seq_len: 256}
validation: {every: 16}
