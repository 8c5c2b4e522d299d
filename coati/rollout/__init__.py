"""Token lists in; token lists, log-probs and finish reasons out."""

from coati.rollout.base import Reply, Request, Respond, Rollout, Sampling
from coati.rollout.native import NativeRollout

__all__ = ["NativeRollout", "Reply", "Request", "Respond", "Rollout", "Sampling"]
