"""A game with hints, and data on which a tiny model learns to play it: see docs/agents.md.

python examples/agents/guessing.py FOLDER writes traces.jsonl, train.jsonl and test.jsonl there.
"""

import json
import random
import sys
from pathlib import Path

GUESSES = 3
RANGES = [(low, high) for low in range(4) for high in range(6, 10)]
HELD_OUT = [(0, 7), (1, 9), (2, 6), (3, 8)]


class Guessing:
    """Three guesses at a digit; + means higher. A win gives 1, and a guess that was ruled out costs 0.5."""

    def reset(self, low: int, high: int, secret: int) -> None:
        self.low, self.high, self.secret, self.guesses = low, high, secret, 0

    def step(self, reply: str) -> tuple[str, float, bool]:
        self.guesses += 1
        done = self.guesses == GUESSES
        if reply not in list("0123456789"):
            return "?", -0.5, done
        guess = int(reply)
        if guess == self.secret:
            return "", 1.0, True
        reward = 0.0 if self.low <= guess <= self.high else -0.5
        if guess < self.secret:
            self.low = max(self.low, guess + 1)
            return "+", reward, done
        self.high = min(self.high, guess - 1)
        return "-", reward, done


def won(completions: list, secret: list[int], **columns: list) -> list[float]:
    """With the weight 0, it only logs the share of games won."""
    return [float(messages[-1]["content"] == str(digit)) for messages, digit in zip(completions, secret, strict=True)]


def games(ranges: list[tuple[int, int]]) -> list[dict]:
    return [
        {"prompt": [{"role": "user", "content": f"{low} to {high}"}], "low": low, "high": high, "secret": secret}
        for low, high in ranges
        for secret in range(low, high + 1)
    ]


def trace(row: dict, rng: random.Random) -> dict:
    """A poor player: it starts anywhere, and moves one to four steps as the last hint says."""
    game, messages, done = Guessing(), list(row["prompt"]), False
    game.reset(row["low"], row["high"], row["secret"])
    guess = rng.randrange(10)
    while not done:
        hint, _, done = game.step(str(guess))
        messages += [{"role": "assistant", "content": str(guess)}, {"role": "user", "content": hint}]
        steps = rng.randint(1, 4)
        guess = min(guess + steps, 9) if hint == "+" else max(guess - steps, 0)
    return {"messages": messages[:-1]}


def write_data(folder: Path) -> None:
    rng, train = random.Random(0), games([each for each in RANGES if each not in HELD_OUT])
    files = {"traces": [trace(row, rng) for row in train * 60], "train": train, "test": games(HELD_OUT) * 10}
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    write_data(Path(sys.argv[1]))
