# With --strategy accelerate, this runs coati's deepspeed_zero3. Only the stage and the offload device are read.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
mixed_precision: bf16
deepspeed_config:
  zero_stage: 3
  offload_optimizer_device: none  # or cpu
