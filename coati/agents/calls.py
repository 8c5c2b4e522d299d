"""These names live in `coati.rewards.waiting`."""

from coati.rewards.waiting import finished as finished
from coati.rewards.waiting import in_thread as in_thread
