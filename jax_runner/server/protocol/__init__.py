"""Turns OpenAI's request bodies into the engine's requests, and outputs into responses. Nothing here uses HTTP."""
