"""One global batch gives one result, whatever the strategy, the number of ranks and the micro-batch size."""

import pytest
import torch
from safetensors.torch import load_file

from coati.cli import main
from tests.support.models import plain_classifier, plain_lm
from tests.support.runs import ANSWERS, PAIRS, PROMPTS, flags, read_rows, run_on_ranks, write_rows

STRATEGIES = ["ddp", "colossalai_zero2"]
CASES = ["sft", "sft-lora", "reward", "reward-lora", "ppo", "ppo-lora"]


class Cases:
    """5 rows in batches of 4 leave one rank without any row in every second step."""

    def __init__(self, tiny, folder):
        self.tiny, self.folder = tiny, folder
        for name, rows in {"sft": ANSWERS[:5], "reward": PAIRS[:5], "ppo": PROMPTS}.items():
            write_rows(folder / f"{name}.jsonl", rows)

    def path(self, case, strategy, ranks):
        return self.folder / f"{case}-{strategy}-{ranks}"

    def command(self, case, strategy, ranks, **changes):
        command, _, lora = case.partition("-")
        family, rows = "llama" if lora else "gpt2", self.folder / f"{command}.jsonl"
        settings = {
            "strategy": strategy,
            "save_path": self.path(case, strategy, ranks),
            "precision": "fp32",
            "lr": 1e-3,
        }
        settings |= {"lora_rank": 4 * bool(lora), "weight_decay": 0.01, "warmup_steps": 2, "eval_dataset": rows}
        settings |= {"pretrain": self.tiny.causal(family, stops=tuple(range(2, 400, 7)) if command == "ppo" else ())}
        settings |= {"micro_batch_tokens": 2048 if ranks == 1 else 24, "grad_checkpoint": ranks > 1 and bool(lora)}
        if command == "ppo":
            settings |= {"prompt_dataset": rows, "rm_path": self.tiny.classifier(family), "num_episodes": 2}
            settings |= {"experience_batch_size": 12 // ranks, "train_batch_size": 4 // ranks, "max_new_tokens": 8}
            settings |= {"pretrain_dataset": self.folder / "sft.jsonl", "ptx_batch_size": 4 // ranks, "top_p": 0.95}
            settings |= {"kl_target": 1, "kl_horizon": 20, "normalize_rewards": True, "num_update_steps": 1}
        else:
            settings |= {"dataset": rows, "batch_size": 4 // ranks, "max_epochs": 2}
        return [command, *flags(**settings | changes)]


@pytest.fixture(scope="module")
def cases(tiny, tmp_path_factory):
    cases = Cases(tiny, tmp_path_factory.mktemp("parity"))
    for case in CASES:
        main(cases.command(case, "naive", 1))
        main(cases.command(case, "naive", 1, lr=0, save_path=cases.path(case, "start", 1)))
    run_on_ranks(2, [cases.command(case, strategy, 2) for case in CASES for strategy in STRATEGIES], cases.folder)
    return cases


def flat_weights(folder):
    weights = {(file.name, k): v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    return torch.cat([weights[key].flatten().double() for key in sorted(weights)])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_ranks_give_the_result_of_one_process(cases, strategy, case):
    got, wanted, start = cases.path(case, strategy, 2), cases.path(case, "naive", 1), cases.path(case, "start", 1)
    (plain_classifier if case.startswith("reward") else plain_lm)(got)
    for ours, theirs in zip(read_rows(got / "metrics.jsonl"), read_rows(wanted / "metrics.jsonl"), strict=True):
        keys = [key for key in theirs if not key.startswith("time/")]
        assert {k: ours[k] for k in keys} == pytest.approx({k: theirs[k] for k in keys}, rel=1e-4, abs=2e-5)
    for part in ("", "critic") if case.startswith("ppo") else ("",):
        error, moved = ((flat_weights(other / part) - flat_weights(wanted / part)).norm() for other in (got, start))
        assert error < 1e-3 * moved
    if case.startswith("ppo"):
        texts = [[(s["prompt"], s["completion"]) for s in read_rows(run / "samples.jsonl")] for run in (got, wanted)]
        assert texts[0] == texts[1] and 0 < ours["eos_rate"] < 1
