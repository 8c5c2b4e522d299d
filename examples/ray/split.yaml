# 64 GPUs on eight nodes: a group for each model. `gpus` is for each node.
- {models: [actor], nodes: 3, gpus: 8}
- {models: [critic], nodes: 3, gpus: 8}
- {models: [reference], gpus: 4}
- {models: [reward], gpus: 4}
- {models: [rollout], gpus: 8}
