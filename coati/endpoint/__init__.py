"""The policy behind an OpenAI-compatible endpoint, and the users' own agents that call it."""
