# Level 1: GPT-2 learns to finish film reviews on a positive note. A regression check for any change, on one GPU.
# First run prepare.py. This suite has not been run yet, so its bounds are aims and not measurements.
command: ppo
seeds: [0, 1, 2]
settings:
  pretrain: openai-community/gpt2
  rm_path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  prompt_dataset: runs/sentiment-inputs/prompts.jsonl
  eval_dataset: runs/sentiment-inputs/held_out.jsonl
  max_new_tokens: 16
  num_episodes: 100
  experience_batch_size: 128
  train_batch_size: 32
  lr: 1e-5
  kl_coef: 0.3
  kl_target: 8
  kl_horizon: 512
  eval_every: 20
  save_every: 20
at_least:
  eval/reward: 3  # the log-odds that a review is positive
at_most:
  eval/kl: 12
