"""What a decoder must know of the images in a prompt, beyond their features."""

from collections.abc import Sequence

from coati.models.vision import Vision


def position_shift(vision: Vision, prompt: list[int]) -> int:
    """What to add to the index of a token after `prompt` to get its rotary position. It is 0 in most families."""
    positions = vision.positions(prompt)
    return 0 if positions is None else int(positions.max()) + 1 - len(prompt)


def last_seen(vision: Vision, rows: Sequence[list[int]], spans: Sequence[range]) -> list[int] | None:
    """For each token in the rows' spans, the last position that it sees. None if that is always its own."""
    image_ends = [{at: image[-1] for image in vision.two_way_spans(row) for at in image} for row in rows]
    if not any(at in ends for ends, span in zip(image_ends, spans, strict=True) if ends for at in span):
        return None
    return [ends.get(at, at) for ends, span in zip(image_ends, spans, strict=True) for at in span]
