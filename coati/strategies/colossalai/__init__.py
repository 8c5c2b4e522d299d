"""ColossalAI's ZeRO-2 and Gemini."""

from coati.strategies.colossalai.gemini import GeminiStrategy
from coati.strategies.colossalai.zero2 import Zero2CpuStrategy, Zero2Strategy

__all__ = ["GeminiStrategy", "Zero2CpuStrategy", "Zero2Strategy"]
