"""ColossalAI's ZeRO-2 and Gemini."""
