"""Input processing: from a caller's prompts and parameters to requests. It runs outside the step's lock."""
