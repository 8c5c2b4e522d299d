"""Samples of several turns: the policy calls tools, or plays in an environment."""

from coati.agents.loading import agent_files as agent_files
from coati.agents.player import Player as Player
