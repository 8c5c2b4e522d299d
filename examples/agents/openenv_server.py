"""The guessing game as an OpenEnv environment, which knows nothing of coati: see docs/ecosystem.md.

python examples/agents/openenv_server.py PORT serves it on this machine.
"""

import sys

import uvicorn
from guessing import Guessing
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

SESSIONS = 1024  # each trajectory of a batch holds one


class Guess(Action):
    text: str


class Hint(Observation):
    text: str = ""


class GuessingEnvironment(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self) -> None:
        super().__init__()
        self.game = Guessing()

    def reset(self, low: int, high: int, secret: int, **options: object) -> Hint:
        self.game.reset(low, high, secret)
        return Hint()

    def step(self, action: Guess, **options: object) -> Hint:
        text, reward, done = self.game.step(action.text)
        return Hint(text=text, reward=reward, done=done)

    @property
    def state(self) -> State:
        return State(step_count=self.game.guesses)


if __name__ == "__main__":
    app = create_fastapi_app(GuessingEnvironment, Guess, Hint, max_concurrent_envs=SESSIONS)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
