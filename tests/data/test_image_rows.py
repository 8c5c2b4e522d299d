"""The shapes in which rows give images, and the rule on paths."""

import csv
import json
import tracemalloc

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coati.config.data import DataOptions, PreviewConfig
from coati.data import Conversation, DataSource, Turn, as_answer, as_pairs, as_prompt, as_texts, read_rows
from coati.data.conversation import IMAGE
from coati.data.parts import read_message, with_data_urls
from coati.data.shapes import as_feedback
from coati.errors import UserError
from coati.images import Image
from coati.tools.preview import preview
from tests.support.pictures import data_url, file_bytes, picture, pixels, said
from tests.support.runs import write_rows

A, B = picture(1), picture(2, (20, 50))
GOOD = {"role": "assistant", "content": "Red."}
URLS = [{"type": "image_url", "image_url": {"url": data_url(image)}} for image in (A, B)]


def read(dataset, recognise=as_answer, **options):
    return read_rows(DataSource.open(dataset, "--dataset"), "train", recognise, DataOptions(**options))


def shown(conversation):
    """Each turn's text with a star for an image, and the pixels of the images."""
    texts = [turn.content.replace(IMAGE, "*") for turn in conversation.turns]
    return texts, pixels(image.open() for image in conversation.images)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data/img").mkdir(parents=True)
    A.save(tmp_path / "data/img/a.png")
    B.save(tmp_path / "data/img/b.png")
    A.save(tmp_path / "outside.png")
    return tmp_path / "data"


PATHS, PLACES = ["img/a.png", "img/b.png"], said("user", None, "This or ", None, "?")
SHAREGPT = [{"from": "human", "value": "<image>This or <image>?"}, {"from": "gpt", "value": "Red."}]
IN_FILES = {
    "TRL's messages": {"messages": [PLACES, GOOD], "images": PATHS},
    "TRL's prompt": {"prompt": [PLACES], "completion": [GOOD], "images": PATHS},
    "paths in parts": {
        "messages": [said("user", *({"type": "image", "path": PATHS[0]}, "This or ", {"image": PATHS[1]}, "?")), GOOD]
    },
    "OpenAI": {"messages": [said("user", URLS[0], "This or ", URLS[1], "?"), GOOD]},
    "both ways": {"messages": [said("user", URLS[0], "This or ", None, "?"), GOOD], "image": PATHS[1]},
    "LLaMA-Factory": {"conversations": SHAREGPT, "images": PATHS},
    "Alpaca": {"instruction": "<image>This or <image>?", "output": "Red.", "images": PATHS},
    "URLs in a column": {"messages": [PLACES, GOOD], "images": [data_url(A), data_url(B)]},
}


@pytest.mark.parametrize("name", IN_FILES)
def test_every_shape_gives_the_same_dialogue(folder, name):
    file = write_rows(folder / "rows.jsonl", [IN_FILES[name]])
    assert shown(read(file)[0]) == (["*This or *?", "Red."], pixels([A, B]))
    assert shown(read(file, as_prompt)[0].conversation) == (["*This or *?"], pixels([A, B]))


def test_tables_and_python_give_images_too(folder):
    pyarrow = pytest.importorskip("pyarrow.parquet")
    import pyarrow as arrow

    row, wanted = {"messages": [PLACES, GOOD]}, (["*This or *?", "Red."], pixels([A, B]))
    files = [file_bytes(A), file_bytes(B)]
    stored = [{"bytes": files[0], "path": "gone.png"}, {"bytes": None, "path": PATHS[1]}]
    for images in (files, stored):
        rows = [{"messages": [PLACES, said("assistant", "Red.")], "images": images}]
        pyarrow.write_table(arrow.Table.from_pylist(rows), folder / "rows.parquet")
        assert shown(read(folder / "rows.parquet")[0]) == wanted
    with open(folder / "rows.csv", "w") as file:
        table = [
            ["prompt", "completion", "photos"],
            ["<image>This or <image>?", "Red.", json.dumps(PATHS)],
            ["Q", "A", ""],
        ]
        csv.writer(file).writerows(table)
    assert list(map(shown, read(folder / "rows.csv", columns="images=photos"))) == [wanted, (["Q", "A"], [])]
    for images in ([A, B], files, [folder / path for path in PATHS], np.array(files, object)):
        assert shown(read([row | {"images": images}])[0]) == wanted


def test_a_datasets_image_column_is_read_as_it_is_stored(folder):
    datasets = pytest.importorskip("datasets")
    photo = file_bytes(A, "JPEG")
    rows = datasets.Dataset.from_dict({"prompt": ["Q"], "completion": ["A"], "image": [photo], "mask": [[photo]]})
    rows = rows.cast_column("image", datasets.Image()).cast_column("mask", datasets.Sequence(datasets.Image()))
    rows.save_to_disk(folder / "saved")
    for dataset in (rows, folder / "saved", rows.remove_columns("image").rename_column("mask", "images")):
        assert [image.read_bytes() for image in read(dataset)[0].images] == [photo]
    assert isinstance(rows[0]["image"], PIL.Image.Image)  # the user's own data set is as it was

    remote = datasets.Dataset.from_dict({"prompt": ["Q"], "image": ["http://127.0.0.1:9/a.png"]})
    with pytest.raises(UserError, match=r"row 1: .*nothing is fetched"):
        read(remote.cast_column("image", datasets.Image()), as_prompt)


def test_without_placeholders_images_go_before_the_first_question():
    turns = [
        {"role": "system", "content": "S"},
        {"role": "user", "content": "Q"},
        GOOD,
        {"role": "user", "content": "R"},
    ]
    rows = [{"messages": [*turns, GOOD], "images": [A, B]}, {"prompt": "Q", "completion": "A", "images": []}]
    assert list(map(shown, read(rows))) == [(["S", "**Q", "Red.", "R", "Red."], pixels([A, B])), (["Q", "A"], [])]


def test_a_tag_stays_text_where_no_image_goes_with_it():
    rows = [
        {"prompt": "What is <image> in SVG?", "completion": "A tag.", "image": None},
        {"prompt": "<image>Draw it.", "completion": "<image>", "image": A},
        {"messages": [said("user", None, "Is it <image>?"), GOOD], "image": A},
    ]
    wanted = [["What is <image> in SVG?", "A tag."], ["*Draw it.", "<image>"], ["*Is it <image>?", "Red."]]
    assert [shown(row)[0] for row in read(rows)] == wanted


def test_every_side_of_a_row_has_its_images():
    pair = {"prompt": [said("user", None, "Q")], "chosen": "good", "rejected": "bad", "image": A}
    whole = {side: [said("user", None, "Q"), said("assistant", pair[side])] for side in ("chosen", "rejected")}
    ranked = {"prompt": "Q", "ranked": ["good", "bad"], "image": A}
    wanted = [(["*Q", answer], pixels([A])) for answer in ("good", "bad")]
    for row in (pair, whole | {"image": A}, ranked):
        assert list(map(shown, read([row], as_pairs)[0])) == wanted
        assert list(map(shown, read([row], as_texts)[0].named.values())) == wanted
    assert [shown(*item.named.values()) for item in read([pair], as_feedback)] == wanted


BAD_ROWS = {
    "there is no image file": {"prompt": "Q", "image": "img/c.png"},
    "no PNG, JPEG": {"prompt": "Q", "image": "rows.jsonl"},
    "placeholders for 2 images, but 'image' has 1": {"prompt": [PLACES], "image": PATHS[0]},
    "placeholders for 1 images, but 'images' has 2": {"prompt": "<image>Q", "images": PATHS},
    "placeholders for 0 images, but 'image' has 1": {"prompt": [said("user", URLS[0])], "image": PATHS[1]},
    "there is no 'image' or 'images' column": {"prompt": [PLACES]},
    "nothing is fetched": {
        "prompt": [said("user", {"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a"}})]
    },
    "not valid base64": {"prompt": "Q", "image": "data:image/png;base64,%%%"},
    "no video or audio": {"prompt": "Q", "image": "data:video/mp4;base64,AAAA"},
    "which a model cannot write": {"prompt": [said("user", "Q"), said("assistant", URLS[0])]},
    "an image must be": {"prompt": "Q", "image": 7},
    "only small copies": {"prompt": "Q", "images": [{"thumbnail": data_url(A)}]},
    "beside its content": {"prompt": [{"role": "user", "content": "Q", "images": PATHS}]},
    "no question": {"messages": [GOOD], "image": PATHS[0]},
}


@pytest.mark.parametrize("message", BAD_ROWS)
def test_a_bad_image_names_its_row_and_can_be_skipped(folder, message):
    file = write_rows(folder / "rows.jsonl", [{"prompt": "Q", "image": PATHS[0]}, BAD_ROWS[message]])
    with pytest.raises(UserError, match=rf"rows.jsonl, line 2: .*{message}"):
        read(file, as_prompt)
    assert len(read(file, as_prompt, skip_bad_rows=True)) == 1


def test_a_path_lies_under_the_data_or_the_image_root(folder, monkeypatch):
    outside = folder.parent / "outside.png"
    (folder / "link.png").symlink_to(outside)
    monkeypatch.chdir(folder.parent)

    def image_at(path, **options):
        file = write_rows(folder / "rows.jsonl", [{"prompt": "Q", "image": str(path)}])
        return pixels(image.open() for image in read(file, as_prompt, **options)[0].conversation.images)

    assert image_at(folder / PATHS[0]) == image_at("../data/img/a.png") == image_at(" img\\a.png ") == pixels([A])
    for path in (outside, "../outside.png", "link.png", "../none.png"):
        with pytest.raises(UserError, match=r"line 1: .* lies outside .*image_root"):
            image_at(path)
    for path in (outside, "../outside.png", "link.png", "outside.png"):
        assert image_at(path, image_root=folder.parent) == pixels([A])
    with pytest.raises(UserError, match="no image file"):
        image_at("outside.png")  # the working directory does not count
    with pytest.raises(UserError, match="is no folder"):
        image_at(PATHS[0], image_root=outside)
    with pytest.raises(UserError, match="lies outside"):
        read([{"prompt": "Q", "image": outside}], as_prompt, image_root=folder)


def test_each_file_has_its_own_folder(tmp_path):
    for name, image in (("one", A), ("two", B)):
        (tmp_path / name).mkdir()
        image.save(tmp_path / name / "x.png")
        write_rows(tmp_path / name / "rows.jsonl", [{"prompt": "Q", "completion": "A", "image": "x.png"}])
    assert [shown(row)[1] for row in read(str(tmp_path / "*/rows.jsonl"))] == [pixels([A]), pixels([B])]


def test_images_that_came_as_bytes_do_not_stay_in_memory():
    def rows():
        for seed in range(100):
            noise = np.random.default_rng(seed).integers(0, 256, (100, 100, 3), dtype=np.uint8)
            data = file_bytes(PIL.Image.fromarray(noise), "BMP")
            yield {"prompt": "Q", "image": data, "mask": {"bytes": data}}

    read(list(rows())[:1], as_prompt)  # for the imports
    tracemalloc.start()
    prompts = read(rows(), as_prompt)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1_000_000  # the rows hold 6 MB
    for prompt, row in zip(prompts, rows(), strict=True):
        assert prompt.columns["image"].read_bytes() == prompt.columns["mask"]["bytes"] == row["image"]


def test_the_preview_is_json_that_reads_back(folder):
    file = write_rows(folder / "rows.jsonl", [{"prompt": "Q", "completion": "A", "image": PATHS[0]}])
    lines = json.loads(json.dumps(list(preview(PreviewConfig(file=file)))))
    assert shown(read(lines)[0]) == (["*Q", "A"], pixels([A]))


def test_another_program_cannot_name_a_file(folder):
    message = said("user", URLS[0], "This or ", URLS[1], "?")
    turn = read_message(message)
    assert shown(Conversation((turn,), "dialogue")) == (["*This or *?"], pixels([A, B]))
    assert with_data_urls(turn.message) == message and Turn.of(turn.message) == turn
    assert read_message({"role": "user", "content": IMAGE}).parts == [{"type": "text", "text": "\\udbac"}]
    path = str(folder / PATHS[0])
    for url in (path, f"file://{path}", {"path": path}, None):
        with pytest.raises(UserError, match="data:"):
            read_message(said("user", {"type": "image_url", "image_url": url}))


IMAGES = [Image(str(number), (1, 1), b"") for number in range(3)]
CONTENTS = st.lists(st.sampled_from(["a", "bc", *IMAGES]), min_size=1, max_size=4)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(CONTENTS, min_size=1, max_size=3), st.integers(0, 30))
def test_shortening_loses_no_image_and_keeps_the_roles_in_turn(questions, characters):
    turns = [turn for parts in questions for turn in (Turn.of(said("user", *parts)), Turn("assistant", "de"))]
    whole = Conversation(tuple(turns[:-1]), "dialogue")
    short = whole.shortened(characters)
    assert short.images == whole.images and all(turn.content.count(IMAGE) == len(turn.images) for turn in short.turns)
    assert [turn.role for turn in short.turns] == [turn.role for turn in whole.turns][: len(short.turns)]
    assert "".join(turn.text for turn in whole.turns).endswith("".join(turn.text for turn in short.turns))
