# With --strategy accelerate, this runs coati's fsdp. Only the offload switch is read.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_offload_params: false
