"""Training runs whose global batch is the same on 1, 2, 3 or 4 ranks, and the check that two of them agree."""

import shlex

import pytest
import torch
from safetensors.torch import load_file

from coati.cli import main
from coati.embedded import helpdesk
from tests.support.models import plain_classifier, plain_lm
from tests.support.runs import PROMPTS, flags, read_rows, write_rows

CASES = ["sft", "sft-lora", "reward", "reward-lora", "ppo", "ppo-lora", "dpo-lora", "grpo"]
BATCH = 12
RL = ("ppo", "grpo")


class Cases:
    """With 13 rows, every second step has a single row; so has PPO's evaluation. The other ranks then have none."""

    def __init__(self, tiny, folder):
        self.tiny, self.folder = tiny, folder
        rows = {
            "sft": helpdesk.sft_rows(13),
            "reward": helpdesk.pair_rows(True)[:13],
            "dpo": helpdesk.pair_rows(True)[:13],
            "ppo": PROMPTS,
            "one": PROMPTS[:1],
        }
        self.data = {name: write_rows(folder / f"{name}.jsonl", rows) for name, rows in rows.items()}

    def path(self, case, label):
        return self.folder / f"{case} {label}".replace("/", "")

    def command(self, case, label, ranks):
        """`case` is COMMAND[-lora][-FAMILY], and `label` is a strategy with any further flags, then a # comment."""
        command, *marks = case.split("-")
        lora, is_rl = "lora" in marks, command in RL
        family = next((mark for mark in marks if mark != "lora"), "llama" if lora else "gpt2")
        settings = {"save_path": self.path(case, f"{label} on {ranks}"), "precision": "fp32", "lr": 1e-3}
        settings |= {
            "lora_rank": 4 * lora,
            "weight_decay": 0.01,
            "warmup_steps": 2,
            "grad_checkpoint": lora and ranks > 1,
        }
        settings |= {"pretrain": self.tiny.causal(family, stops=range(2, 400, 7) if is_rl else ())}
        settings |= {"micro_batch_tokens": 2048 if ranks == 1 else 60 if is_rl else 150}
        if is_rl:
            settings |= {"prompt_dataset": self.data["ppo"], "eval_dataset": self.data["one"], "num_episodes": 2}
            settings |= {"rm_path": self.tiny.classifier(family), "max_new_tokens": 6, "top_p": 0.95}
            settings |= dict.fromkeys(["experience_batch_size", "train_batch_size", "ptx_batch_size"], BATCH // ranks)
            settings |= {"pretrain_dataset": self.data["sft"], "max_datasets_size": 7, "max_input_len": 30}
            settings |= {"kl_target": 1, "kl_horizon": 20, "normalize_rewards": True}
            settings |= {"group_size": 4} if command == "grpo" else {}  # on two and on four ranks, groups span them
        else:
            settings |= {"dataset": self.data[command], "eval_dataset": self.data[command], "max_epochs": 2}
            settings["batch_size"] = BATCH // ranks
        return [command, *flags(**settings), "--strategy", *shlex.split(label, comments=True)]

    def alone(self, case, label="naive"):
        """The folder of this run in one plain process."""
        if not (path := self.path(case, f"{label} on 1")).exists():
            main(self.command(case, label, 1))
        return path

    def load(self, case, folder):
        return (plain_classifier if case.startswith("reward") else plain_lm)(folder)

    def assert_matches_one_process(self, case, label, ranks):
        got, wanted, start = self.path(case, f"{label} on {ranks}"), self.alone(case), self.alone(case, "naive --lr 0")
        self.load(case, got)
        norms = []
        for ours, theirs in zip(read_rows(got / "metrics.jsonl"), read_rows(wanted / "metrics.jsonl"), strict=True):
            keys = [key for key in theirs if not key.startswith("time/")]
            assert {k: ours[k] for k in keys} == pytest.approx({k: theirs[k] for k in keys}, rel=1e-4, abs=2e-5)
            norms.append(abs(ours["grad_norm"] / theirs["grad_norm"] - 1))
        gaps = []
        for part in ("", "critic") if case.startswith("ppo") else ("",):
            error, moved = ((_weights(other / part) - _weights(wanted / part)).norm() for other in (got, start))
            gaps.append((error / moved).item())
        print(f"\nparity | {label} on {ranks} | {case} | weights {max(gaps):.1e} | gradient norms {max(norms):.1e}")
        assert max(gaps) < 1e-4  # as the README states
        if case.startswith(RL):
            texts = [
                [(s["prompt"], s["completion"]) for s in read_rows(run / "samples.jsonl")] for run in (got, wanted)
            ]
            assert texts[0] == texts[1] and 0 < ours["eos_rate"] < 1


def _weights(folder):
    weights = {(file.name, k): v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    return torch.cat([weights[key].flatten().double() for key in sorted(weights)])
