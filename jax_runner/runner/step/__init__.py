"""The compiled programs of a step, and the state that they read and write."""
