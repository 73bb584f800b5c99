"""The slowest pace at which a request's body may arrive."""

import time

MIN_BYTES_PER_SECOND = 1000


class BodyPace:
    """Tells how far a body has fallen behind that pace. Bytes that came early earn no time for later ones."""

    def __init__(self) -> None:
        self.behind_since = time.monotonic()

    def count(self, num_bytes: int) -> None:
        self.behind_since = min(time.monotonic(), self.behind_since + num_bytes / MIN_BYTES_PER_SECOND)
