from coati.assembly.arguments import *  # noqa: F403
