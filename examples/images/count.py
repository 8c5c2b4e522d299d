"""Teach SmolVLM to count shapes with GRPO, on pictures that this script draws. docs/images.md has the results."""

import argparse
import json
from pathlib import Path
from typing import Any

from PIL import Image
from shapes import PROMPT, SIDE, make_rows, with_shuffled_images
from transformers import AutoModelForImageTextToText, AutoProcessor

import coati

REPLY_TOKENS = 6


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pretrain", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--pictures", type=int, default=96, help="to train on")
    parser.add_argument("--held_out", type=int, default=96, help="pictures that are never trained on")
    parser.add_argument("--num_episodes", type=int, default=36, help="of 8 replies to each of 8 pictures")
    parser.add_argument("--save_path", type=Path, default=Path("runs/count"))
    return parser.parse_args()


def write_rows(file: Path, rows: list[dict[str, Any]]) -> Path:
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows), "utf-8")
    return file


def plain_answer(model_folder: Path, picture: Path) -> str:
    """Ask the trained model as its users would, with transformers alone."""
    processor = AutoProcessor.from_pretrained(model_folder)
    model = AutoModelForImageTextToText.from_pretrained(model_folder)
    text = processor.apply_chat_template(PROMPT, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(picture)], return_tensors="pt")
    [tokens] = model.generate(**inputs, max_new_tokens=REPLY_TOKENS, do_sample=False)
    return processor.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()


def with_interval(result: dict[str, Any], key: str = "reward") -> str:
    low, high = result["intervals"][key]
    return f"{result[key]:.1%} ({low:.1%} to {high:.1%})"


def main(flags: argparse.Namespace) -> None:
    (data := flags.save_path / "data").mkdir(parents=True, exist_ok=True)
    held_out = make_rows(data, "held_out", flags.held_out)
    shared = {"reward_fn": "final_number", "max_new_tokens": REPLY_TOKENS, "max_image_pixels": SIDE**2}

    config = coati.GRPOConfig(
        pretrain=flags.pretrain,
        prompt_dataset=write_rows(data / "train.jsonl", make_rows(data, "train", flags.pictures)),
        num_episodes=flags.num_episodes,
        experience_batch_size=64,
        train_batch_size=64,
        temperature=1.5,  # the model is sure of its wrong counts, and must draw a right one to learn from it
        lr=2e-5,
        lr_scheduler="linear",
        kl_coef=0,
        save_path=flags.save_path / "model",
        **shared,
    )
    trained = coati.train_grpo(config).path

    splits = {"held_out": held_out, "shuffled": with_shuffled_images(held_out)}
    tasks = [coati.Task(name=name, prompt_dataset=write_rows(data / f"{name}.jsonl", splits[name])) for name in splits]
    greedy = coati.EvalConfig(
        pretrain=trained, baseline=flags.pretrain, tasks=tasks, temperature=0, samples=1, **shared
    )
    results = coati.evaluate(greedy)["tasks"]
    (flags.save_path / "results.json").write_text(json.dumps(results, indent=2) + "\n", "utf-8")

    print(f"before: {with_interval(results['held_out']['baseline'])}")
    print(f"after: {with_interval(results['held_out'])}")
    print(f"gain: {with_interval(results['held_out'], 'reward_difference')}")
    print(f"after, with shuffled pictures: {with_interval(results['shuffled'])}")
    for row in held_out[2:5]:
        print(f"plain transformers, on {row['answer']} shapes: {plain_answer(trained, data / row['image'])!r}")


if __name__ == "__main__":
    main(parse_flags())
