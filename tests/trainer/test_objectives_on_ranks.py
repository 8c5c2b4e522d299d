"""Each objective gives one result, however its batch is split over ranks and micro-batches."""

import pytest
from safetensors.torch import load_file

from coati.cli import main
from tests.support.forks import on_ranks
from tests.support.runs import PAIRS, PROMPTS, flags, read_rows, write_rows
from tests.support.worker import with_small_tiles

REWARDS = """
def sparse(prompts, completions, completion_ids, **others):
    return [float(ids[0] % 3 == 0) for ids in completion_ids]

def short(prompts, completions, completion_ids, **others):
    return [-len(ids) / 4 for ids in completion_ids]
"""
SPARSE = "--reward_fn {folder}/rewards.py:sparse"
BOTH = f"{SPARSE} {{folder}}/rewards.py:short --normalize_each_reward"
CASES = {
    "dapo": ("ddp", f"grpo --algorithm dapo --group_size 2 {SPARSE} --mask_truncated_completions"),
    "dr_grpo": ("fsdp", f"grpo --algorithm dr_grpo --group_size 2 {SPARSE}"),
    "gspo": ("fsdp", f"grpo --algorithm gspo --group_size 4 {BOTH} --entropy_coef 0.1"),
    "cispo": ("deepspeed_zero3", f"grpo --algorithm cispo --group_size 4 {SPARSE} --entropy_coef 0.1"),
    "reinforce_pp": ("ddp", f"grpo --algorithm reinforce_pp --group_size 4 {SPARSE}"),
    "distill": (
        "fsdp --frozen_models shard",
        f"distill --teacher {{teacher}} {SPARSE} --eval_dataset {{folder}}/one.jsonl",
    ),
    "gemini": ("colossalai_gemini", f"grpo --algorithm dr_grpo --group_size 2 {SPARSE} --entropy_coef 1"),
    "kto": ("fsdp", "kto"),
    "simpo": ("ddp", "dpo --loss_fn simpo"),
    "orpo": ("ddp", "dpo --loss_fn orpo"),
}


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("objectives")
    (folder / "rewards.py").write_text(REWARDS)
    write_rows(folder / "one.jsonl", PROMPTS[:1])
    pairs, prompts = write_rows(folder / "pairs.jsonl", PAIRS[:7]), write_rows(folder / "prompts.jsonl", PROMPTS)
    start, teacher = tiny.causal("gpt2", stops=range(2, 400, 7)), tiny.causal("llama")

    def command(name, ranks):
        strategy, words = CASES[name]
        settings = {"pretrain": start, "precision": "fp32", "lr": 1e-3, "save_path": folder / f"{name}-{ranks}"}
        settings |= {"precision": "bf16"} if name == "gemini" else {}  # it has no fp32
        settings["micro_batch_tokens"] = 2048 if ranks == 1 else 40
        if words.startswith(("kto", "dpo")):
            settings |= {"dataset": pairs, "eval_dataset": pairs, "batch_size": 6 // ranks}
        else:
            settings |= {"prompt_dataset": prompts, "num_episodes": 2, "max_new_tokens": 6}
            settings |= {"experience_batch_size": 12 // ranks, "train_batch_size": 6 // ranks}
        engine = ["--strategy", *strategy.split()] * (ranks > 1)
        return [*(word.format(folder=folder, teacher=teacher) for word in words.split()), *flags(**settings), *engine]

    on_ranks(2, with_small_tiles, [command(name, 2) for name in CASES])
    for name in CASES:
        main(command(name, 1))
    return folder


@pytest.mark.parametrize("name", [name for name in CASES if name != "gemini"])
def test_two_ranks_give_the_result_of_one_process(folder, tiny, name):
    runs = folder / f"{name}-2", folder / f"{name}-1"
    for got, wanted in zip(*(read_rows(run / "metrics.jsonl") for run in runs), strict=True):
        keys = [key for key in wanted if not key.startswith("time/")]
        assert {key: got[key] for key in keys} == pytest.approx({key: wanted[key] for key in keys}, rel=1e-4, abs=2e-5)
    start = tiny.causal("gpt2", stops=range(2, 400, 7))
    got, wanted, start = (load_file(path / "model.safetensors") for path in (*runs, start))
    error, moved = (sum((other[key] - wanted[key]).square().sum() for key in wanted).sqrt() for other in (got, start))
    assert error < 1e-4 * moved


def test_the_entropy_bonus_under_gemini_follows_plain_bf16(folder):
    got, wanted = (read_rows(folder / f"gemini-{ranks}/metrics.jsonl")[0] for ranks in (2, 1))
    assert got["entropy_bonus"] == pytest.approx(wanted["entropy_bonus"], rel=0.01)
    assert got["grad_norm"] == pytest.approx(wanted["grad_norm"], rel=0.05)
