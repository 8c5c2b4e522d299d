"""Train on a `verifiers` environment, with --agent examples/agents/verifiers_agent.py:solve: see docs/ecosystem.md.

python examples/agents/verifiers_agent.py FILE writes a row there for each of the environment's tasks.
"""

import json
import os
import sys
import uuid
from pathlib import Path

import verifiers.v1 as vf

# For another environment, change these. Without a runtime, `verifiers` would ask for a sandbox in the cloud.
CONFIG = vf.resolve_env_config({"taskset": {"id": "verifiers_game"}, "agent": {"runtime": {"type": "subprocess"}}})
TASKS = list(vf.load_taskset(CONFIG.taskset))


async def solve(base_url: str, api_key: str, task_index: int, **row: object) -> float:
    variable = f"API_KEY_{uuid.uuid4().hex}"  # `verifiers` reads a key only from a variable, and ours all differ
    os.environ[variable] = api_key
    model = vf.ModelContext("policy", vf.EvalClientConfig(base_url=base_url, api_key_var=variable))
    environment = vf.load_environment(CONFIG)
    try:
        async with environment.serving():
            episode = await environment.run_episode(TASKS[task_index], model)
    finally:
        del os.environ[variable]
    if not episode.ok:  # `verifiers` only records a failure, and its reward of 0 would be trained on
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        raise RuntimeError("; ".join(error.message for error in errors))
    return sum(trace.reward for trace in episode.traces)


if __name__ == "__main__":
    rows = [{"prompt": task.data.prompt, "task_index": index} for index, task in enumerate(TASKS)]
    Path(sys.argv[1]).write_text("".join(json.dumps(row, default=vars) + "\n" for row in rows))
