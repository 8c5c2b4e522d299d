"""Sampling: a `Task` says what to ask, and a `Sampler` has the policy answer it and scores the answers.

The trainers, `generate`, `eval` and `check` all get their trajectories here. Start reading at `sampler.py`.
"""

from coati.sampling.sampler import Sampler, ScoringModels
from coati.sampling.task import Draw, Task

__all__ = ["Draw", "Sampler", "ScoringModels", "Task"]
