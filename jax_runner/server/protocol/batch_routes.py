"""The routes that a line of a batch file may name."""

from collections.abc import Callable
from typing import Any

from .call import ApiCall
from .chat import ChatCall
from .completions import CompletionCall
from .pooling import EmbeddingCall, RerankCall
from .served import ServedModel

# Each takes the body, and the seed for one that has none.
BATCH_ROUTES: dict[str, Callable[[ServedModel, Any, int | None], ApiCall]] = {
    call.route: call for call in (CompletionCall, ChatCall, EmbeddingCall, RerankCall)
}
