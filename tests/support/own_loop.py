"""A user's script: each `coati ppo` command in a JSON list, as a hand-written loop with the reward count_vowels."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import coati
from coati.cli.parser import parse


def train_by_hand(commands):
    for command in commands:
        config = replace(parse(command)[1], reward_fn=None)
        with coati.PPOLoop(config) as loop:
            while not loop.done:
                queries = loop.prompts()
                responses = loop.generate(queries)
                texts = loop.tokenizer.batch_decode([reply[reply % 7 != 2] for reply in responses])  # not stop tokens
                stats = loop.step(queries, responses, [sum(map(text.count, "aeiou")) / 4 for text in texts])
                loop.log_stats({**stats, "rank": loop.rank})


if __name__ == "__main__":
    train_by_hand(json.loads(Path(sys.argv[1]).read_text()))
