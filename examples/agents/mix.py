"""Two tasks in one run: the calculator agent, whose answers are checked, and advice that a judge scores.

python examples/agents/mix.py --pretrain runs/traces --judge_url http://127.0.0.1:8000/v1 --judge_model NAME

Start from a model that sometimes calls tools, such as runs/traces of docs/first-agent.md. The judge's key, if it
needs one, is COATI_JUDGE_KEY. Add --check to audit the rewards and see the cost, without training.
The questions and the rubric are model-written.
"""

import argparse
import random

from calculator import multiply, problem

import coati
from coati.rewards import Judge

RUBRIC = """A good reply gives one piece of advice that is safe, fits the problem, and can be followed at once.
It is polite and has at most three sentences. Padding and repetition cost marks, and an empty reply gets 0."""
DEVICES = ["phone", "laptop", "printer", "radio", "camera", "tablet"]
TROUBLES = ["will not start", "gets very hot", "fell into water", "makes a strange noise"]


def tasks(judge: Judge) -> list[coati.Task]:
    rng = random.Random(0)
    products = [problem(a, b) for a, b in zip(*(rng.sample(range(100, 1000), 400) for _ in "ab"), strict=True)]
    texts = [f"My {device} {trouble}. What should I do?" for device in DEVICES for trouble in TROUBLES]
    questions = [{"prompt": [{"role": "user", "content": text}]} for text in rng.sample(texts, len(texts))]
    return [
        coati.Task(
            name="calculator",
            weight=3,
            prompt_dataset=products[16:],
            eval_dataset=products[:16],
            tools=multiply,
            max_turns=3,
            reward_fn="final_number",
        ),
        coati.Task(name="advice", prompt_dataset=questions[4:], eval_dataset=questions[:4], reward_fn=judge),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for flag in ("--pretrain", "--judge_url", "--judge_model"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--num_episodes", type=int, default=10)
    parser.add_argument("--max_new_tokens", type=int, default=96)
    parser.add_argument("--save_path", default="runs/mix")
    parser.add_argument("--check", action="store_true")
    settings = vars(parser.parse_args())
    settings["tasks"] = tasks(Judge(settings.pop("judge_url"), settings.pop("judge_model"), RUBRIC))

    if settings.pop("check"):
        print(coati.check(coati.CheckConfig(**settings)))
    else:
        result = coati.train_grpo(coati.GRPOConfig(**settings))
        for task in settings["tasks"]:
            key = f"eval/task/{task.name}/reward"
            print(f"{task.name}: held-out reward {result.start[key]:.2f} before, {result.metrics[-1][key]:.2f} after.")
