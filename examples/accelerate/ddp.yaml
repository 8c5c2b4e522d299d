# accelerate launch --config_file examples/accelerate/ddp.yaml examples/train_prompts.py --strategy accelerate
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU  # also without GPUs: MULTI_CPU starts a single process unless MPI is set up
num_machines: 1
num_processes: 2
mixed_precision: "no"  # or bf16, fp16; a --precision flag wins
