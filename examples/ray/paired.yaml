# 16 GPUs: the actor with its reference, the critic with the reward model, and generation apart.
- {models: [actor, reference], gpus: 8}
- {models: [critic, reward], gpus: 4}
- {models: [rollout], gpus: 4}
