"""Requests that end with their prompts: embeddings, classes, scores, and values for each token."""
