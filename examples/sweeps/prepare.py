"""Write the prompts that the sentiment suites read, and with --tiny train the models of tiny.yaml.

    python examples/sweeps/prepare.py --dataset cornell-movie-review-data/rotten_tomatoes
    python examples/sweeps/prepare.py --positive rt-polarity.pos --negative rt-polarity.neg --tiny

docs/sweeps.md describes the suites.
"""

import argparse
import json
import sys
from pathlib import Path

import coati

sys.path.insert(0, str(Path(__file__).parents[1] / "sentiment"))
from sentences import Sentences, first_words, from_dataset, from_files

FOLDER = Path("runs/sentiment-inputs")  # the suites name it too
WORDS = 2000
HELD_OUT_PROMPTS = 128  # of each kind


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dataset", help="a `datasets` name or folder with text and label (1 is positive)")
    parser.add_argument("--positive", help="instead: a text file with a positive sentence on each line")
    parser.add_argument("--negative", help="and one with negative sentences")
    parser.add_argument("--held_out", type=int, default=331, help="the last so many of each kind are never trained on")
    parser.add_argument("--tiny", action="store_true", help="also train a tiny GPT-2 and its reward model")
    parser.add_argument("--steps", type=int, default=600, help="for each of the two")
    flags = parser.parse_args()
    if bool(flags.dataset) == bool(flags.positive and flags.negative):
        parser.error("give either --dataset, or both --positive and --negative")
    return flags


def write_prompts(name: str, sentences: list[str]) -> None:
    lines = [json.dumps({"prompt": prompt}) + "\n" for prompt in first_words(sentences)]
    (FOLDER / name).write_text("".join(lines), "utf-8")


def save_random_model(sentences: list[str], path: Path) -> None:
    """Two layers, over the commonest words and pieces of the others."""
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer, set_seed

    tokenizer = GPT2Tokenizer().train_new_from_iterator(
        [sentences], WORDS, new_special_tokens=["<pad>"], show_progress=False
    )
    tokenizer.pad_token = "<pad>"
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    set_seed(0)
    config = GPT2Config(vocab_size=len(tokenizer), n_positions=256, n_embd=64, n_layer=2, n_head=4, **ids)
    GPT2LMHeadModel(config).save_pretrained(path)
    tokenizer.save_pretrained(path)


def train_tiny_models(train: Sentences, held_out: Sentences, steps: int) -> None:
    def pairs(sentences: Sentences) -> list[dict[str, str]]:
        return [{"chosen": good, "rejected": bad} for good, bad in zip(*sentences, strict=False)]

    texts = train.positive + train.negative
    save_random_model(texts, FOLDER / "random")
    shared = {"max_steps": steps, "precision": "fp32", "overwrite": True}
    rows = [{"text": text} for text in texts]
    coati.train_sft(coati.SFTConfig(pretrain=FOLDER / "random", dataset=rows, save_path=FOLDER / "sft", **shared))
    coati.train_reward_model(
        coati.RewardConfig(
            pretrain=FOLDER / "random",
            dataset=pairs(train),
            eval_dataset=pairs(held_out),
            save_path=FOLDER / "reward",
            **shared,
        )
    )


def main(flags: argparse.Namespace) -> None:
    everything = from_dataset(flags.dataset) if flags.dataset else from_files(flags.positive, flags.negative)
    train, held_out = everything.split(flags.held_out)
    FOLDER.mkdir(parents=True, exist_ok=True)
    write_prompts("prompts.jsonl", train.positive + train.negative)
    write_prompts("held_out.jsonl", [sentence for kind in held_out for sentence in kind[:HELD_OUT_PROMPTS]])
    if flags.tiny:
        train_tiny_models(train, held_out, flags.steps)


if __name__ == "__main__":
    try:
        main(parse_flags())
    except coati.UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
