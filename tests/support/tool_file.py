"""Tools and environments as users write them. It imports nothing of coati, so TRL can train with it too."""

import asyncio
import os
import signal
import time


def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One.
        b: Two.
    """
    time.sleep(os.urandom(1)[0] / 50_000)  # so that calls finish in another order each time
    return a + b


async def negate(a: int) -> int:
    """Negate.

    Args:
        a: One.
    """
    await asyncio.sleep(0)
    return -a


class Tally:
    """TRL's kind."""

    def reset(self, **row):
        self.total = row["start"]
        return " Go."

    def put(self, a: int) -> int:
        """Put.

        Args:
            a: One.
        """
        self.total += a
        return self.total

    def get_reward(self):
        return self.total / 10


class Game:
    """Three turns, unless the policy says 0."""

    steps = 0

    def reset(self, start):
        self.turns, self.start = 0, start
        return " Play."

    def step(self, reply):
        Game.steps += 1
        if Game.steps == int(os.environ.get("KILL_AT_STEP", 0)):
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(os.urandom(1)[0] / 50_000)
        self.turns += 1
        said = reply.strip()[-1:]
        return f"Again {self.turns}.", (ord(said or " ") + self.start) % 5 / 4, self.turns == 3 or said == "0"


def last_digit(completions, **columns):
    return [ord((messages[-1]["content"] or " ")[-1]) % 10 / 10 + len(messages) / 10 for messages in completions]


def tally(environments, **columns):
    return [float(environment.total) for environment in environments]
