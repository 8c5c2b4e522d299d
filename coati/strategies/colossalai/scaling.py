import math
from collections.abc import Callable, Iterable

from torch import Tensor

from coati.strategies.precision import sharded_norm
from coati.strategies.training import TrainingEngine


class Scaling:
    """Takes the place of ColossalAI's mixed-precision mixin, so that all strategies scale, clip and skip alike."""

    def __init__(self, engine: TrainingEngine, gradient_shards: Callable[[], Iterable[Tensor]]) -> None:
        self.engine = engine
        self.gradient_shards = gradient_shards
        self.norm = math.nan

    def should_skip_step(self) -> bool:
        self.norm = sharded_norm(self.gradient_shards(), self.engine.world)
        return not math.isfinite(self.norm)

    def get_grad_div_scale(self) -> float:
        return self.engine.divisor(self.norm)

    def pre_backward(self, loss: Tensor) -> Tensor:
        return loss

    def pre_zero_grad(self) -> None: ...
