"""Renders a chat template within a budget of steps, characters and time for each conversation.

Nothing can stop Jinja from outside, so the template is compiled with a call to the budget in every loop, macro and
output. transformers still prepares the variables and supplies the sandbox. It renders a stub that calls this version.
"""

import contextvars
import functools
import threading
import time
from collections.abc import Callable, Mapping, Sized
from typing import Any

from .workers import check_in

# A small conversation gets a small budget, so that it can't cost much more to answer than to send.
BASE_STEPS = 500_000
STEPS_PER_CHARACTER = 10
BASE_CHARACTERS = 1_000_000
CHARACTERS_PER_CHARACTER = 8  # a text counts again for each macro that it passes through
MAX_CHARACTERS = 64_000_000
MAX_SECONDS = 5.0  # of the thread's own CPU time, so a busy machine doesn't use it up

_CHECK_SECONDS = 0.002
_RENDER = "jax_runner_render"
_DICT_ATTRIBUTES = frozenset(dir(dict))
_budget: contextvars.ContextVar["TemplateBudget"] = contextvars.ContextVar("budget")
_compiling = threading.Lock()


class BudgetError(ValueError):
    """A template has used up its budget."""


class TemplateBudget:
    """One conversation's allowance. Steps and time count for all its renderings, and characters for each one."""

    def __init__(self, name: str, size: int) -> None:
        """Sizes the budget by the number of characters in all that the template is given, as JSON."""
        self._name = name
        self._max_steps = BASE_STEPS + STEPS_PER_CHARACTER * size
        self._max_characters = min(BASE_CHARACTERS + CHARACTERS_PER_CHARACTER * size, MAX_CHARACTERS)
        self._num_steps = 0
        self._num_characters = 0
        self._seconds = 0.0  # of the renderings that are over
        self._started_at = 0.0
        self._next_check = 0.0

    def __enter__(self) -> None:
        """Starts a rendering."""
        check_in(self._seconds)
        self._num_characters = 0
        self._started_at = time.thread_time()
        self._next_check = time.monotonic() + _CHECK_SECONDS

    def __exit__(self, *exception: object) -> None:
        self._seconds += time.thread_time() - self._started_at

    def step(self) -> None:
        """Counts one turn of a loop, or one call of a macro."""
        self._num_steps += 1
        if self._num_steps > self._max_steps:
            raise self._error(f"takes more than {self._max_steps:,} steps")
        if time.monotonic() > self._next_check:  # reading the CPU time costs a system call
            seconds = self._seconds + time.thread_time() - self._started_at
            if seconds > MAX_SECONDS:
                raise self._error(f"takes more than {MAX_SECONDS:g} seconds")
            check_in(seconds)
            self._next_check = time.monotonic() + _CHECK_SECONDS

    def write(self, num_characters: int) -> None:
        self._num_characters += num_characters
        self.check_length(self._num_characters)

    def check_length(self, num_characters: int) -> None:
        if num_characters > self._max_characters:
            raise self._error(f"writes more than {self._max_characters:,} characters")

    def _error(self, excess: str) -> BudgetError:
        return BudgetError(f"the chat template {excess} for {self._name}, which is the limit; send fewer messages")


def apply_template(
    tokenizer: Any, source: str, messages: list[Any], budget: TemplateBudget, variables: Mapping[str, Any]
) -> str:
    """Returns what `tokenizer.apply_chat_template` would, unless the template passes its budget."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    stub = _stub_of(source)
    with _compiling:
        compiled_stub = _compile_jinja_template(stub)  # from the cache where transformers will find it again
        if _RENDER not in compiled_stub.globals:
            compiled_stub.globals[_RENDER] = _compile_metered(compiled_stub.environment, source)
    _budget.set(budget)
    with budget:
        return tokenizer.apply_chat_template(messages, chat_template=stub, tokenize=False, **variables)


@functools.lru_cache(32)
def _stub_of(source: str) -> str:
    """Returns a template that calls the metered one. The source stays as a comment, where transformers finds names."""
    return "{# " + source.replace("#", " ") + " #}{{ " + _RENDER + "() }}"


def _compile_metered(environment: Any, source: str) -> Callable[[Any], str]:
    """Compiles a template with its meters. It changes the environment, which transformers makes for each template."""
    import jinja2

    # A filter that takes the context is never run ahead of time by the compiler.
    for meter in (_step, _written, _kept, _stored):
        environment.filters[meter.__name__] = jinja2.pass_context(meter)
    environment.intercepted_binops = frozenset({"*"})
    environment.binop_table["*"] = _multiply
    environment.getattr = _quick_getattr(environment.getattr, jinja2.utils.Namespace)
    tree = environment.parse(source)
    _add_meters(tree)
    template = environment.from_string(tree.set_environment(environment))
    return jinja2.pass_context(lambda context: template.render(context.get_all()))


def _add_meters(tree: Any) -> None:
    from jinja2 import nodes

    def through(meter: Callable[..., Any], value: Any) -> Any:
        return nodes.Filter(value, meter.__name__, [], [], None, None, lineno=value.lineno)

    for node in list(tree.find_all((nodes.For, nodes.Macro, nodes.Output, nodes.Assign, nodes.List))):
        match node:
            case nodes.For(test=test) if test is not None:
                node.test = through(_step, test)
            case nodes.For() | nodes.Macro():
                node.body.insert(0, nodes.ExprStmt(through(_step, nodes.Const(None, lineno=node.lineno))))
                node.body[0].lineno = node.lineno
            case nodes.Output():
                node.nodes = [through(_written, child) for child in node.nodes]
            case nodes.Assign() if not isinstance(node.node, nodes.Const | nodes.Name | nodes.Getattr | nodes.Getitem):
                node.node = through(_kept, node.node)
            case nodes.List():
                node.items = [item if isinstance(item, nodes.Const) else through(_stored, item) for item in node.items]


def _step(context: Any, value: Any) -> Any:
    _budget.get().step()
    return value


def _written(context: Any, value: Any) -> str:
    text = value if isinstance(value, str) else str(value)
    _budget.get().write(len(text))
    return text


def _kept(context: Any, value: Any) -> Any:
    """Checks a variable's new value. Some templates gather their whole output in one."""
    if isinstance(value, str | list):
        _budget.get().check_length(len(value))
    return value


def _stored(context: Any, value: Any) -> Any:
    """Counts an item of a new list. Some templates gather their output in one, and join it at the end."""
    if isinstance(value, str):
        _budget.get().write(len(value))
    return value


def _multiply(left: Any, right: Any) -> Any:
    for repeated, count in ((left, right), (right, left)):
        if isinstance(repeated, Sized) and isinstance(count, int):
            _budget.get().check_length(len(repeated) * count)
    return left * right


def _quick_getattr(sandboxed: Callable[[Any, str], Any], namespace_type: type) -> Callable[[Any, str], Any]:
    """Returns a `getattr` that skips the sandbox's slow checks for a dictionary's or a namespace's data."""

    def get(owner: Any, name: str) -> Any:
        kind = type(owner)
        if kind is dict:
            if name in owner and name not in _DICT_ATTRIBUTES:
                return owner[name]
        elif issubclass(kind, namespace_type) and name[0] != "_":
            value = getattr(owner, name, get)
            if not callable(value):
                return value
        return sandboxed(owner, name)

    return get
