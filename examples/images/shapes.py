"""Pictures of coloured circles and squares on a white ground, as rows that ask how many there are."""

import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

SIDE, CELLS = 512, 4  # each shape has a cell of a 4 x 4 grid to itself, so none hides another
MOST_SHAPES = 8
COLOURS = ("red", "green", "blue", "orange")
QUESTION = "How many shapes are there? Answer with a number."
PROMPT = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]


def draw(count: int, rng: random.Random) -> Image.Image:
    picture, cell_side = Image.new("RGB", (SIDE, SIDE), "white"), SIDE // CELLS
    pen = ImageDraw.Draw(picture)
    for cell in rng.sample(range(CELLS**2), count):
        x, y = (cell_side * place + cell_side // 2 + rng.randint(-12, 12) for place in divmod(cell, CELLS))
        radius, shape = rng.randint(30, 48), rng.choice([pen.ellipse, pen.rectangle])
        shape((x - radius, y - radius, x + radius, y + radius), fill=rng.choice(COLOURS))
    return picture


def make_rows(folder: Path, split: str, size: int) -> list[dict[str, Any]]:
    """Draw a split's pictures into `folder`. Its name seeds them, and every count is equally frequent."""
    rng, rows = random.Random(split), []
    for number in range(size):
        count, file = 1 + number % MOST_SHAPES, f"{split}-{number}.png"
        draw(count, rng).save(folder / file)
        rows.append({"prompt": PROMPT, "image": file, "answer": str(count)})
    return rows


def with_shuffled_images(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The same rows with their pictures dealt at random. Only a model that ignores them scores as well on these."""
    images = random.Random(0).sample([row["image"] for row in rows], len(rows))
    return [row | {"image": image} for row, image in zip(rows, images, strict=True)]
