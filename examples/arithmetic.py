"""GRPO on a task that a CPU can teach: add two numbers, within twelve tokens. See docs/first-grpo.md."""

import argparse
import random
from pathlib import Path

import coati

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--pretrain", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--num_episodes", type=int, default=20, help="of 32 samples each")
parser.add_argument("--held_out", type=int, default=200, help="sums that are never trained on, in either order")
parser.add_argument("--save_path", type=Path, default=Path("runs/arithmetic"))
flags = parser.parse_args()

sums = [(a, b) for a in range(1, 50) for b in range(1, a + 1)]
random.Random(0).shuffle(sums)
rows = [{"system": "You do sums.", "prompt": f"{a} + {b} = ?", "answer": str(a + b)} for a, b in sums]
config = coati.GRPOConfig(
    pretrain=flags.pretrain,
    prompt_dataset=rows[flags.held_out :],
    eval_dataset=rows[: flags.held_out],
    reward_fn="final_number",
    max_new_tokens=12,
    num_episodes=flags.num_episodes,
    train_batch_size=32,
    lr_scheduler="linear",
    kl_coef=0.01,
    save_path=flags.save_path,
)
result = coati.train_grpo(config)
for name, line in (("before", result.start), ("after", result.metrics[-1])):
    print(f"{name}: {line['eval/reward']:.1%} right, {line['eval/eos_rate']:.0%} ended, KL {line['eval/kl']:.1f}")
