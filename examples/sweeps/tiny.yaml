# Level 1, scaled down to about four minutes on one CPU core. First run prepare.py with --tiny.
command: ppo
seeds: [0, 1, 2]
settings:
  pretrain: runs/sentiment-inputs/sft
  rm_path: runs/sentiment-inputs/reward
  prompt_dataset: runs/sentiment-inputs/prompts.jsonl
  eval_dataset: runs/sentiment-inputs/held_out.jsonl
  precision: fp32
  max_new_tokens: 16
  num_episodes: 100
  num_update_steps: 1
  lr: 1e-3
  save_every: 20
grid:
  kl_coef: [0.1, 0.4]
at_least:
  eval/reward: 1  # it starts near -0.5
at_most:
  eval/kl: 12
