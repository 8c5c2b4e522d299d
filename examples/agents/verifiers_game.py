"""The guessing game as a `verifiers` environment, which knows nothing of coati: see docs/ecosystem.md."""

import verifiers.v1 as vf
from guessing import HELD_OUT, RANGES, Guessing, games
from openai import AsyncOpenAI

__all__ = ["ChatHarness", "GuessingEnv", "GuessingTaskset"]  # `verifiers` finds the three parts here


class GuessingData(vf.TaskData):
    low: int
    high: int
    secret: int


class GuessingTask(vf.Task[GuessingData]):
    pass


class GuessingTaskset(vf.Taskset[GuessingTask, vf.TasksetConfig]):
    def load(self) -> list[GuessingTask]:
        rows = games([each for each in RANGES if each not in HELD_OUT])
        return [GuessingTask(GuessingData(**row | {"prompt": row["prompt"][0]["content"]})) for row in rows]


class GuessingConfig(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig()


class GuessingEnv(vf.Env[GuessingConfig]):
    async def run(self, task: GuessingTask, agents: vf.Agents) -> None:
        game, total = Guessing(), 0.0
        game.reset(task.data.low, task.data.high, task.data.secret)
        async with agents.agent.interaction(task) as interaction:
            segment = await interaction.turn()
            while not segment.terminated:
                hint, reward, done = game.step(segment.last_reply)
                total += reward
                if done:
                    break
                segment = await interaction.turn(hint)
        interaction.trace.record_reward("game", total)


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    """One call of the model for each turn. The built-in harness `null` would start a process for each."""

    SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data) -> vf.ProgramResult:
        turns = [vf.UserMessage(content=data.prompt)] if isinstance(data.prompt, str) else data.prompt
        messages = [{"role": turn.role, "content": turn.content} for turn in turns]
        async with AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            await client.chat.completions.create(model=ctx.model, messages=messages)  # the trace records the reply
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")
