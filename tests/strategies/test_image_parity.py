"""With images too, every strategy gives the result of one process, and a resumed run that of an unbroken one."""

import json
import shlex
import shutil
from itertools import product

import pytest
from transformers import AutoModel

from coati.models.vision import KNOWN_FAMILIES
from tests.support.cases import RL, Cases
from tests.support.forks import on_ranks, run_commands
from tests.support.runs import ROOT, flags, outcome, read_rows
from tests.support.vision import write_image_rows

BATCH = 6
THROUGH_SHARDS = "--generation sharded --frozen_models shard"
GEMINI = "colossalai_gemini --precision bf16"
EXACT = ["ddp", "accelerate", "fsdp", "colossalai_zero2", *(f"deepspeed_zero{stage}" for stage in (1, 2, 3))]
# A case is COMMAND-FAMILY, with -tower for --train_vision and -lora for an adapter.
QUICK = [
    # FSDP goes first, while the second rank has never built this model itself.
    *(("sft-llava-tower", name) for name in ("fsdp", "ddp", "accelerate", "colossalai_zero2", "deepspeed_zero3")),
    *(("reward-qwen2_5_vl", name) for name in ("ddp", "fsdp", "colossalai_zero2", "deepspeed_zero3")),
    ("grpo-gemma3-tower", f"fsdp {THROUGH_SHARDS}"),
    ("grpo-gemma3-tower", "deepspeed_zero2"),
    ("ppo-idefics3", f"deepspeed_zero3 {THROUGH_SHARDS}"),
]
WIDE = [
    *product([f"sft-{name}-tower" for name in KNOWN_FAMILIES], ["fsdp", "colossalai_zero2", "deepspeed_zero3"]),
    *product(["dpo-mistral3-lora-tower", "kto-smolvlm", "ppo-qwen3_5-tower", "grpo-qwen2_5_vl-lora"], EXACT),
    *product(
        ["ppo-llava-lora-tower", "distill-mistral3-tower", "grpo-qwen3_5"],
        [f"fsdp {THROUGH_SHARDS}", f"deepspeed_zero3 {THROUGH_SHARDS}", "ddp --frozen_models offload"],
    ),
]


class ImageCases(Cases):
    """Two of the seven rows have no image. Every second step has one row, and a small pass has one or two."""

    def __init__(self, seeing, folder):
        self.seeing, self.folder, self.data = seeing, folder, write_image_rows(folder, 7)

    def command(self, case, label, ranks):
        command, family, *marks = case.split("-")
        settings = {"pretrain": self.seeing(family), "save_path": self.path(case, f"{label} on {ranks}")}
        settings |= {"precision": "fp32", "lr": 1e-3, "weight_decay": 0.01, "warmup_steps": 2}
        settings |= {"lora_rank": 4 * ("lora" in marks), "train_vision": "tower" in marks}
        settings |= {"micro_batch_tokens": 2048 if ranks == 1 else 60, "grad_checkpoint": "lora" in marks and ranks > 1}
        if command in (*RL, "distill"):
            settings |= {"pretrain": self.talkative(family), "prompt_dataset": self.data[command], "num_episodes": 2}
            settings |= {"max_new_tokens": 4, "reward_fn": f"{ROOT}/tests/support/runs.py:hash_tokens", "kl_coef": 0.1}
            settings |= dict.fromkeys(["experience_batch_size", "train_batch_size"], BATCH // ranks)
            settings |= {} if command == "ppo" else {"group_size": 3}
            settings |= {"teacher": self.seeing(family, 1)} if command == "distill" else {}
        else:
            settings |= {"dataset": self.data[command], "max_epochs": 2, "batch_size": BATCH // ranks}
        return [command, *flags(**settings), "--strategy", *shlex.split(label)]

    def talkative(self, family):
        """The model with many stop tokens, so that replies differ in length and ranks end at different steps."""
        if not (folder := self.folder / family).exists():
            shutil.copytree(self.seeing(family), folder)
            (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(2, 400, 5))}))
        return folder

    def load(self, case, folder):
        _, report = AutoModel.from_pretrained(folder, output_loading_info=True)
        assert not report["missing_keys"] and not report["mismatched_keys"]


@pytest.fixture(scope="module")
def cases(seeing, tmp_path_factory):
    return ImageCases(seeing, tmp_path_factory.mktemp("image-cases"))


@pytest.mark.parametrize("cells", [QUICK, pytest.param(WIDE, marks=pytest.mark.extra)], ids=["quick", "wide"])
def test_two_ranks_give_the_result_of_one_process(cases, cells):
    on_ranks(2, run_commands, [cases.command(case, label, 2) for case, label in cells])
    for case, label in cells:
        cases.assert_matches_one_process(case, label, 2)


@pytest.mark.parametrize(
    "chosen",
    [
        ["sft-llava-tower", "reward-qwen2_5_vl"],
        pytest.param([f"sft-{name}-tower" for name in KNOWN_FAMILIES if name != "llava"], marks=pytest.mark.extra),
    ],
    ids=["quick", "wide"],
)
def test_gemini_follows_plain_bf16(cases, chosen):
    on_ranks(2, run_commands, [cases.command(case, GEMINI, 2) for case in chosen])
    for case in chosen:
        runs = cases.path(case, f"{GEMINI} on 2"), cases.alone(case, "naive --precision bf16")
        ours, theirs = ([line["loss"] for line in read_rows(path / "metrics.jsonl")] for path in runs)
        assert ours == pytest.approx(theirs, rel=0.01)


@pytest.mark.parametrize("marks", ["", "-tower", "-lora-tower"])
@pytest.mark.parametrize("family", KNOWN_FAMILIES)
def test_bf16_follows_fp32(cases, family, marks):
    runs = (cases.alone(f"sft-{family}{marks}", f"naive --precision {precision}") for precision in ("bf16", "fp32"))
    half, exact = ([line["loss"] for line in read_rows(path / "metrics.jsonl")] for path in runs)
    assert half == pytest.approx(exact, rel=0.02)


@pytest.mark.parametrize(
    ("case", "label", "ranks"),
    [
        ("dpo-qwen2_5_vl", "naive", 1),
        ("grpo-gemma3-tower", "naive", 1),
        pytest.param("ppo-idefics3-lora-tower", "fsdp", 2, marks=pytest.mark.extra),
        pytest.param("sft-llava-tower", "deepspeed_zero3", 2, marks=pytest.mark.extra),
        pytest.param("sft-mistral3-tower", GEMINI, 2, marks=pytest.mark.extra),
    ],
)
def test_a_resumed_run_equals_the_unbroken_one(cases, tmp_path, case, label, ranks):
    """The resumed run starts with an empty cache of features, so its batches find other images missing there."""
    command = [*cases.command(case, label, ranks), *flags(save_every=1, keep_checkpoints=9), "--resume", "--save_path"]
    on_ranks(ranks, run_commands, [[*command, str(tmp_path / "unbroken")]])
    shutil.copytree(tmp_path / "unbroken", broken := tmp_path / "broken")
    for later in sorted((broken / "checkpoints").iterdir())[1:]:
        shutil.rmtree(later)
    (broken / "model.safetensors").unlink()
    record = json.loads((broken / "run.json").read_text())
    (broken / "run.json").write_text(json.dumps(record | {"status": "running"}))
    on_ranks(ranks, run_commands, [[*command, str(broken)]])
    assert outcome(broken) == outcome(tmp_path / "unbroken")
