# Every model on the same eight GPUs. A model that no group names lives with the actor.
- {models: [actor], gpus: 8}
