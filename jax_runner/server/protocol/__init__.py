"""OpenAI's bodies, to the engine's requests and back. Nothing here knows of HTTP."""
