from coati.assembly.rewards import *  # noqa: F403
