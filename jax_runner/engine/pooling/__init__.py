"""Requests that end with their prompts: embeddings, classes and scores."""
