"""A chat template ends when it has used up its budget, or when its client has left."""

import asyncio
import functools
import itertools
import threading

import pytest

from jax_runner.engine.inputs import chat_budget, workers
from jax_runner.engine.inputs.chat import chat_prompts
from tests.engine.test_limits import MEGABYTE, input_processor, memory_under

pytest.importorskip("jinja2")
pytestmark = pytest.mark.oldest

HI = {"role": "user", "content": "Hi"}
ALL_PAIRS = (
    "{% for m in messages %}{% set next = namespace(found=false) %}{% for i in range(loop.index, messages | length) %}"
    "{% if not next.found %}{% set next.found = true %}{% endif %}{% endfor %}{{ m.role[0] }}{% endfor %}"
)
ENDLESS = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}"
NAME = "messages[0].tool_calls[0].name"


@pytest.fixture(scope="module")
def processor():
    return input_processor(max_model_len=4096)


@pytest.fixture
def render(processor):
    return lambda messages, template: chat_prompts(processor, messages, {"chat_template": template})[0]["prompt"]


def test_a_small_conversation_gets_few_steps(render):
    with pytest.raises(ValueError, match=r"takes more than 8\d\d,\d\d\d steps for conversation 0"):
        render([{"role": "user", "content": ""}] * 1050, ALL_PAIRS)


def test_a_long_conversation_gets_more_steps(render):
    assert render([{"role": "user", "content": "When is high tide? " * 5}] * 1050, ALL_PAIRS) == "u" * 1050


@pytest.mark.parametrize(
    "template",
    [
        ENDLESS,
        "{% for a in range(9999) if false %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(30) }}",
        "{% for a in range(900) %}{% endfor %}a",  # each rendering fits, and the two together don't
    ],
)
def test_every_kind_of_step_counts(render, monkeypatch, template):
    monkeypatch.setattr(chat_budget, "BASE_STEPS", 0)
    with pytest.raises(ValueError, match=r"takes more than 1,\d\d\d steps"):
        render([HI], template)


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ NAME }}{% endfor %}",
        "{% set all %}{% for m in messages %}{{ 'to ' + NAME }}{% endfor %}{% endset %}",
        "{% set n = namespace(a='') %}{% for m in messages %}{% set n.a = n.a + NAME %}{% endfor %}",
        "{% set n = namespace(a=[]) %}{% for m in messages %}{% set n.a = n.a + ['to ' + NAME] %}{% endfor %}",
        "{{ NAME * messages | length }}",
        "{{ 'a' * 500000000 }}",
    ],
)
def test_a_long_name_is_not_written_for_each_result(render, template):
    call = {"role": "assistant", "tool_calls": [{"name": "a" * 250_000}]}
    messages = [call, *[{"role": "tool", "content": ""}] * 2000]
    with memory_under(20 * MEGABYTE), pytest.raises(ValueError, match=r"writes more than 3,\d\d\d,\d\d\d characters"):
        render(messages, template.replace("NAME", NAME))


@pytest.fixture
def slow_steps(monkeypatch):
    """Each step reads the clock, which shows one more second each time."""
    monkeypatch.setattr(chat_budget, "_CHECK_SECONDS", -1)
    monkeypatch.setattr(chat_budget.time, "thread_time", itertools.count().__next__)


def test_slow_steps_use_up_the_time(render, slow_steps):
    with pytest.raises(ValueError, match="takes more than 5 seconds"):
        render([HI], "{% for a in range(10) %}{% endfor %}")


def test_a_slow_template_moves_out_of_the_quick_lane(render, slow_steps):
    threads = []

    def work():
        threads.append(threading.current_thread().name)
        return render([HI], "{% for m in messages %}a{% endfor %}")

    assert asyncio.run(workers.InputWorkers().run("quick", work)) == "a"
    assert threads == ["jax-runner quick_0", "jax-runner slow_0"]


def test_a_template_ends_when_its_caller_leaves(render, monkeypatch):
    is_running = threading.Event()
    has_left = threading.Event()
    checks = []

    def check_in(seconds):
        checks.append(seconds)
        if len(checks) == 2:  # the first is before the template starts
            is_running.set()
            has_left.wait(60)
        workers.check_in(seconds)

    async def main():
        pool = workers.InputWorkers()
        task = asyncio.create_task(pool.run("slow", functools.partial(render, [HI], ENDLESS)))
        await asyncio.to_thread(is_running.wait, 60)
        task.cancel()
        await asyncio.wait([task])
        has_left.set()
        await pool.run("slow", list)  # the lane has one thread, so the template has ended

    monkeypatch.setattr(chat_budget, "check_in", check_in)
    asyncio.run(main())
    assert len(checks) == 2


@pytest.mark.parametrize(
    "template",
    [
        "  {% for m in messages if m.role %}\n{{ loop.length }}{{ loop.last }}{% break %}{% else %}a{% endfor %}\n#}\n",
        "{% for a in [[1, [2]], 3] recursive %}{{ loop(a) if a is iterable else a * 2 }}{% endfor %}{{ 'a' * 2 }}",
        "{% generation %}{{ messages[0].get('role') }}{{ messages[0].none }}{{ none }}{% endgeneration %}",
        "{% autoescape true %}<{{ '<' }}{{ ['<'] }}{{ '<' | safe }}{% endautoescape %}",
        "{% set d = {'items': 1} %}{% set n = namespace(a=d) %}{{ n.a.items() | list }}{{ n.b }}{{ n.__class__ }}",
    ],
)
def test_counting_changes_no_text(processor, render, template):
    assert render([HI], template) == processor.tokenizer.apply_chat_template(
        [HI], chat_template=template, tokenize=False
    )
