# Level 2: level 1's task on large models, for a machine with eight 80 GB GPUs. Every variant has 128 samples in an
# episode and 64 in an optimizer step.
# First run prepare.py. This suite has not been run yet, so its bounds are aims and not measurements.
command: ppo
seeds: [0, 1, 2]
settings:
  rm_path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  prompt_dataset: runs/sentiment-inputs/prompts.jsonl
  eval_dataset: runs/sentiment-inputs/held_out.jsonl
  precision: bf16
  max_new_tokens: 16
  num_episodes: 100
  lr: 5e-6
  kl_coef: 0.3
  kl_target: 8
  kl_horizon: 512
  eval_every: 20
  save_every: 20
variants:
  gpt2-xl:
    pretrain: openai-community/gpt2-xl
    experience_batch_size: 128
    train_batch_size: 64
    micro_batch_tokens: 384  # a step's 1,400 or so tokens are accumulated over about four passes
    frozen_models: offload
  cerebras-6.7b-zero2:
    pretrain: cerebras/Cerebras-GPT-6.7B
    strategy: deepspeed_zero2
    processes: 8
    experience_batch_size: 16
    train_batch_size: 8
    grad_checkpoint: true
    frozen_models: shard
  cerebras-6.7b-zero3:
    pretrain: cerebras/Cerebras-GPT-6.7B
    strategy: deepspeed_zero3
    processes: 8
    experience_batch_size: 16
    train_batch_size: 8
    grad_checkpoint: true
    frozen_models: shard
at_least:
  eval/reward: 3  # the log-odds that a review is positive
at_most:
  eval/kl: 12
