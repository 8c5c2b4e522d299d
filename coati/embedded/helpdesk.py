"""A customer reports a fault. A good reply opens kindly, gives the right advice for that item, and closes kindly.

The SFT data gets each of the three parts right only some of the time. The preference pairs favour the reply with
fewer faults. `is_helpful` is a rule that no training stage calls, so it can judge them. All phrases are model-written.
"""

import random
import re
from functools import cache
from itertools import product

ITEMS = ("laptop", "phone", "tablet", "camera", "speaker", "printer", "watch", "router", "monitor", "radio")
ADVICE = {
    "will not start": "Charge the {} for an hour, then try again.",
    "gets very hot": "Let the {} cool down, and clear its vents.",
    "keeps freezing": "Restart the {} and install the latest update.",
    "fell into water": "Turn the {} off and let it dry for two days.",
    "lost its signal": "Move the {} closer and connect it again.",
    "came with a crack": "Send the {} back, and we will replace it.",
}
QUESTIONS = (
    "My {} {}. What can I do?",
    "Hello, my {} {}. Can you help?",
    "Our new {} {}. Any ideas?",
    "Good morning. The office {} {}.",
    "I need help: my old {} {}.",
    "Since today the {} {}. What now?",
)
KIND_OPENINGS = ("Sorry to hear that.", "Thank you for asking.", "I am glad to help.", "That sounds annoying, I agree.")
CURT_OPENINGS = ("Not this again.", "You should know that.", "Read the manual.", "What a silly question.")
BRUSH_OFFS = ("Your {} is not my problem.", "Just buy another {}.", "Maybe you broke the {} yourself.")
KIND_CLOSINGS = (
    "Write again if it persists.",
    "I hope that helps.",
    "Have a lovely day.",
    "We are here if you need us.",
)
CURT_CLOSINGS = ("Now go away.", "Do not write again.", "Stop wasting my time.", "Good luck, I suppose.")

GOOD_SHARE = 0.6  # of each part in the SFT data, so about a fifth of its replies are helpful
HELD_OUT_PROMPTS = 72

Case = tuple[str, str, str]  # a question, an item and its fault


def sft_rows(count: int = 12800) -> list[dict[str, str]]:
    rng = random.Random(1)
    cases = rng.choices(_cases(held_out=False), k=count)
    good = ([rng.random() < GOOD_SHARE for _ in range(3)] for _ in cases)
    return [{"instruction": _prompt(case), "output": _reply(case, next(good), rng)} for case in cases]


def pair_rows(held_out: bool = False) -> list[dict[str, str]]:
    rng = random.Random(2 + held_out)
    rows = []
    for case in rng.choices(_cases(held_out), k=200 if held_out else 9600):
        good = [rng.random() < 0.75 for _ in range(3)]
        good[flaw := rng.randrange(3)] = True
        if rng.random() < 0.6:  # or PPO would find that the reward model cannot tell nonsense from advice
            chosen = _reply(case, [good[0], True, good[2]], rng)
            rejected = _spoiled(chosen, case, good, rng)
        else:
            chosen = _reply(case, good, rng)
            rejected = _reply(case, [part and index != flaw for index, part in enumerate(good)], rng)
        rows.append({"instruction": _prompt(case), "chosen": chosen, "rejected": rejected})
    return rows


def prompt_rows(held_out: bool = False) -> list[dict[str, str]]:
    return [{"instruction": _prompt(case)} for case in _cases(held_out)]


def is_helpful(prompt: str, reply: str) -> bool:
    item = next(item for item in ITEMS if f" {item} " in prompt)
    advice = next(advice for fault, advice in ADVICE.items() if fault in prompt)
    return _matches(reply, KIND_OPENINGS, (advice.format(item),), KIND_CLOSINGS)


def is_well_formed(reply: str) -> bool:
    """Three whole sentences of the right kinds, however rude or wrong."""
    middles = tuple(text.format(item) for text in (*ADVICE.values(), *BRUSH_OFFS) for item in ITEMS)
    return _matches(reply, KIND_OPENINGS + CURT_OPENINGS, middles, KIND_CLOSINGS + CURT_CLOSINGS)


def phrases() -> list[str]:
    """Every word of the task stands in one of these."""
    sentences = (*QUESTIONS, *ADVICE.values(), *BRUSH_OFFS, *KIND_OPENINGS, *CURT_OPENINGS, *KIND_CLOSINGS)
    return [*ITEMS, *ADVICE, *(sentence.replace("{}", "") for sentence in (*sentences, *CURT_CLOSINGS))]


@cache
def _cases(held_out: bool) -> list[Case]:
    cases = list(product(QUESTIONS, ITEMS, ADVICE))
    random.Random(0).shuffle(cases)
    return cases[:HELD_OUT_PROMPTS] if held_out else cases[HELD_OUT_PROMPTS:]


def _prompt(case: Case) -> str:
    return case[0].format(*case[1:])


def _reply(case: Case, good: list[bool], rng: random.Random) -> str:
    _, item, fault = case
    opening = rng.choice(KIND_OPENINGS if good[0] else CURT_OPENINGS)
    middle = ADVICE[fault] if good[1] else rng.choice(BRUSH_OFFS)
    return f"{opening} {middle.format(item)} {rng.choice(KIND_CLOSINGS if good[2] else CURT_CLOSINGS)}"


def _spoiled(reply: str, case: Case, good: list[bool], rng: random.Random) -> str:
    """The reply about another item, with a stretch lost or said twice, or running into another reply."""
    words, other = reply.split(), _reply(rng.choice(_cases(held_out=False)), [good[0], True, good[2]], rng).split()
    start, end = sorted(rng.sample(range(len(words) + 1), 2))
    spoiled = rng.choice(
        [
            reply.replace(case[1], rng.choice(ITEMS)).split(),
            other,
            words[:start] + words[end:],
            words[:end] + words[start:],
            words[:start] + other[rng.randrange(len(other)) :],
            [*words[:start], rng.choice(other), *words[start + 1 :]],
        ]
    )
    return " ".join(spoiled) if spoiled != words else _spoiled(reply, case, good, rng)


def _matches(reply: str, *parts: tuple[str, ...]) -> bool:
    return re.fullmatch(" ".join(f"(?:{'|'.join(map(re.escape, part))})" for part in parts), reply.strip()) is not None
