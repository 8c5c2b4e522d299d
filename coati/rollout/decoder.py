"""The former name of `PagedDecoder`."""

from coati.rollout.paged import PagedDecoder as Decoder

__all__ = ["Decoder"]
