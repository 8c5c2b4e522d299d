#!/usr/bin/env bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@300

# sbatch examples/slurm.sbatch --pretrain MODEL --rm_path DIR --prompt_dataset FILE
# One task for each GPU, with eight cores each and all of a node's memory. coati reads its rank and the first host from
# Slurm's variables.
# Five minutes before the time limit, the ranks get SIGTERM and save. A requeued job keeps its id, and so goes on from
# its checkpoint. To go on in a new job, give it the earlier one's --save_path.
export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"  # some versions of Slurm do not pass it on
srun --kill-on-bad-exit=1 coati ppo --strategy fsdp --save_path "runs/ppo-$SLURM_JOB_ID" --resume --save_every 10 "$@"
