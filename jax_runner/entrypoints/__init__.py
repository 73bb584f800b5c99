"""`LLM` and `AsyncLLM`, and the code that puts an engine together for them."""
