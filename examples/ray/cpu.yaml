# To try it on two cores: coati ppo --placement examples/ray/cpu.yaml
- {models: [actor, reference], cpu_workers: 1}
- {models: [critic, reward], cpu_workers: 1}
