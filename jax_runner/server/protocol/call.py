"""What every route that runs the model has in common."""

import abc
from collections.abc import Iterable
from typing import Any

from ...engine.request import RequestGroup


class ApiCall(abc.ABC):
    """One call of the API. Building it is slow, since it tokenizes and compiles grammars."""

    groups: list[RequestGroup]  # ready to run

    @abc.abstractmethod
    def response(self, outputs: Iterable[Any]) -> dict[str, Any]:
        """From the final output of each of `groups`, in any order."""
