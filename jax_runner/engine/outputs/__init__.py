"""What requests produce: tokens, text and log-probabilities, and the results that callers get."""
