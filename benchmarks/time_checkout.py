"""DPO or SFT in whichever coati is on the path, through the first release's public names. versus_trl.py calls this.

python time_checkout.py dpo|sft SETTINGS.json
"""

import json
import resource
import sys
from pathlib import Path

import torch

import coati


class Clock(coati.Callback):
    def __init__(self):
        self.lines, self.memory = [], 0

    def on_step(self, step, metrics):
        self.lines.append(metrics)
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        self.memory = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident  # before the export


if __name__ == "__main__":
    command, file = sys.argv[1:]
    train, kind = {"dpo": (coati.train_dpo, coati.DPOConfig), "sft": (coati.train_sft, coati.SFTConfig)}[command]
    train(kind(**json.loads(Path(file).read_text("utf-8"))), [clock := Clock()])
    first, *lines = clock.lines
    result = {"warm_up_seconds": first["time/total"], "iteration_seconds": [line["time/total"] for line in lines]}
    result["iteration_tokens"] = [round(line["time/tokens_per_second"] * line["time/total"]) for line in lines]
    print(json.dumps(result | {"peak_memory_gib": clock.memory / 2**30}))
