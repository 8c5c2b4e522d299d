"""A rollout turns prompts into replies, both as tokens. Start reading at `base.py`."""

from coati.rollout.base import Decoder, Respond, Rollout
from coati.rollout.native import NativeRollout
from coati.rollout.requests import Reply, Request, Sampling, StopStrings

__all__ = ["Decoder", "NativeRollout", "Reply", "Request", "Respond", "Rollout", "Sampling", "StopStrings"]
