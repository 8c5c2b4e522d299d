from coati.assembly.builders import *  # noqa: F403
