"""Train on an OpenEnv server, with --environment examples/agents/openenv_client.py:Remote: see docs/ecosystem.md.

For another environment, change the fields of the action and of the observation.
"""

import os

from openenv.core import GenericEnvClient

URL = os.environ.get("OPENENV_URL", "http://127.0.0.1:8000")


class Remote:
    """One session with the server. coati makes an instance for each trajectory of a batch, and reuses them."""

    def __init__(self) -> None:
        self.client = GenericEnvClient(base_url=URL)

    async def reset(self, prompt: object, seed: int, **columns: object) -> str:
        result = await self.client.reset(seed=seed, **columns)
        return result.observation["text"]

    async def step(self, reply: str) -> tuple[str, float, bool]:
        result = await self.client.step({"text": reply})
        return result.observation["text"], result.reward or 0.0, result.done

    async def close(self) -> None:
        await self.client.close()
