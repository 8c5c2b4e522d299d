#!/usr/bin/env bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8

# sbatch examples/slurm.sbatch --pretrain MODEL --rm_path DIR --prompt_dataset FILE
# One task for each GPU. coati reads its rank and the first host from Slurm's variables.
srun --kill-on-bad-exit=1 coati ppo --strategy fsdp "$@"
