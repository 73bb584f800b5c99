"""The experts that each of a request's tokens was sent to."""

import numpy as np

from ..records import RoutingShape


class RoutedExperts:
    def __init__(self, shape: RoutingShape) -> None:
        self.num_known = 0  # positions
        self._choices = np.empty((0, shape.num_layers, shape.top_k), shape.dtype)  # with room to grow

    def take(self, start: int, choices: np.ndarray) -> None:
        """Stores choices. Positions that come again are ignored, since the tokens were sampled under the first."""
        stop = start + len(choices)
        if not start <= self.num_known < stop:
            return
        if stop > len(self._choices):
            grown = np.empty((stop + stop // 2, *choices.shape[1:]), self._choices.dtype)
            grown[: self.num_known] = self._choices[: self.num_known]
            self._choices = grown
        self._choices[self.num_known : stop] = choices[self.num_known - start :]
        self.num_known = stop

    def truncate(self, length: int) -> None:
        self.num_known = min(self.num_known, length)

    def view(self, start: int, stop: int) -> np.ndarray:
        """Returns [stop - start, layers, top_k], read-only since later outputs share its memory."""
        view = self._choices[start:stop]
        view.flags.writeable = False
        return view
