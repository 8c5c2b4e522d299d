# GRPO on GSM8K's word problems, for GPUs. These settings are a starting point: they have not been run at this size.
#   torchrun --nproc_per_node=8 -m coati grpo --config examples/gsm8k.yaml
pretrain: Qwen/Qwen2.5-1.5B-Instruct
prompt_dataset: openai/gsm8k
eval_dataset: openai/gsm8k  # its test split
subset: main
reward_fn: final_number
strategy: fsdp
max_input_len: 256
max_new_tokens: 384
group_size: 8
experience_batch_size: 128
train_batch_size: 64
num_episodes: 200
kl_coef: 0.01
eval_every: 20
save_every: 20
resume: true
save_path: runs/gsm8k
