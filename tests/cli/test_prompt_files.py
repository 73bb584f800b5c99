import csv
import io
import json
import tracemalloc
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_runner.cli.prompt_files import FORMATS, csv_files, json_files, open_source, read_entries, source

PROMPTS = ["one, two; three", 'Écris "ça"', "東京"]
HELLO = [{"role": "user", "content": "Hi"}]
OBJECTS = [{"prompt": prompt} for prompt in PROMPTS]
JSON_LINES = "".join(json.dumps(one, ensure_ascii=False) + "\n" for one in OBJECTS)


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


ROWS = [["id", "prompt"], *enumerate(PROMPTS)]
FILES = {
    "a.txt": "\n".join(PROMPTS),
    "a.jsonl": JSON_LINES,
    "lines.JSON": JSON_LINES,
    "lines": JSON_LINES,
    "powershell.json": json.dumps([{"Prompt": prompt} for prompt in PROMPTS], indent=4),
    "a.json": json.dumps(OBJECTS, indent=2, ensure_ascii=False),
    "array.jsonl": json.dumps(OBJECTS),
    "array.txt": json.dumps(OBJECTS, indent=2),
    "strings": json.dumps(PROMPTS),
    "a.CSV": table(ROWS),
    "semicolons.csv": table(ROWS, delimiter=";"),
    "quoted.csv": table(ROWS, quoting=csv.QUOTE_ALL),
    "a.tsv": table(ROWS, delimiter="\t"),
    "tabs.txt": table(ROWS, delimiter="\t"),
    "table": table(ROWS),
    "title.csv": "My prompts, v2,\n,\n" + table(ROWS),
    "titled-prompt.csv": "Prompt,\n\n" + table(ROWS),
    "sep.csv": "sep=;\n" + table(ROWS, delimiter=";"),
    "case.csv": table([["ID", " PROMPT "], *ROWS[1:]]),
    "empty-rows.csv": table([ROWS[0], [], ROWS[1], ["", ""], [" "], *ROWS[2:], ["", ""]]),
    "empty-column.csv": table([[*row, ""] for row in ROWS]),
    "index.csv": table([["", "prompt"], *ROWS[1:]]),
    "spaced.csv": 'id, prompt\n0, "one, two; three"\n1, "Écris ""ça"""\n2, 東京',
    "one-column.csv": 'prompt\none, two; three\n"Écris ""ça"""\n""\n東京\n',
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, form=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        with open_source(str(tmp_path / name)) as opened:
            return list(read_entries(opened, form))

    return read


def texts(entries):
    return [entry.prompt["prompt"] for entry in entries]


@pytest.mark.parametrize("name", FILES)
def test_a_file_reads_the_same_however_it_was_saved(read, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        for line_end in ("\n", "\r\n", "\r"):
            assert texts(read(name, FILES[name].replace("\n", line_end).encode(encoding))) == PROMPTS


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "table"])
def test_standard_input_is_read_twice(monkeypatch, name):
    monkeypatch.setattr("sys.stdin", types.SimpleNamespace(buffer=io.BytesIO(FILES[name].encode())))
    with open_source("-") as opened:
        assert texts(read_entries(opened, None)) == texts(read_entries(opened, None)) == PROMPTS


def test_a_file_may_change_once_it_was_checked(tmp_path):
    (tmp_path / "a").write_text("old\n" * 50_000)
    with open_source(str(tmp_path / "a")) as opened:
        checked = texts(read_entries(opened, None))
        (tmp_path / "a").write_text("new\n" * 60_000)
        assert texts(read_entries(opened, None)) == checked


@pytest.mark.parametrize(
    "lines",
    [
        ["[1] is a footnote", "[2] too"],
        ['["b", "a"] sorted is', "next"],
        ['{"a": 1} means', "next"],
        ['"To be or not to be"'],
        ["Define input, prompt, output"],
        ["First", "Define input, prompt, output", "Last"],
        ['[INST] What does "messages": mean? [/INST]'],
        ["  indented ", "\x1b[1mbold", "a\x0cb\x85c"],
    ],
)
def test_text_that_resembles_another_format_stays_text(read, lines):
    assert texts(read("a.txt", "\n".join(lines))) == lines


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("x.txt", JSON_LINES, "line 1 .* looks like JSON"),
        ("x.txt", '"one"\n"two"', "looks like JSON"),
        ("x.txt", '{"text": "a"}', "looks like JSON"),
        ("x", "My prompts\n\n" + JSON_LINES, "line 3 .* looks like JSON"),
        ("x.txt", '[\n  "one",\n]', "looks like JSON"),
        ("x", '{\n  "prompts": ["a"]\n}', "looks like JSON"),
        ("x.txt", "Prompt\none\ntwo", "header of a table"),
        ("x.txt", "Title\n" + table(ROWS), "line 2 .* header of a table"),
        ("x.txt", 'For Monday\n\nprompt\n"a, b"\n"two\nlines"\n', "line 3 .* header of a table"),
        ("x.txt", "Title\n\nid,prompt\n1,a, b\n2,c, d\n", "line 3 .* header of a table"),
        ("x.txt", "Prompt, please\nHello, world\n", "header of a table"),
        ("x.txt", 'My prompts\n[\n "a",\n "b"\n]\n', "line 2 .* looks like JSON"),
        pytest.param("x.txt", json.dumps({"context": "a" * 70_000, "prompt": "b"}), "looks like JSON", id="long"),
        ("x.csv", "question,answer\na,b", 'no header with a "prompt" column'),
        ("x.csv", 'prompt,id\n"Hello" she said,1', "line 2 .* quote"),
        ("x.txt", "Привет мир\n Привет".encode("utf-16-le"), "UTF-16"),
        ("x.txt", "Привет".encode("utf-16-be"), "UTF-16"),
        ("x.txt", b"one\n" * 60 + "two\n".encode("utf-16-le"), "line 61 .* UTF-16"),
    ],
)
def test_an_ambiguous_file_needs_a_format(read, name, content, cause):
    with pytest.raises(ValueError, match=f"{cause}.*--input-format"):
        read(name, content)
    assert read(name, content, "text")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.txt", b"a\r" * 70_000 + "é".encode("cp1252"), "line 70001 .* not valid Unicode"),
        ("x.json", b"[\n" + b'"a",\n' * 70_000 + b'"\xe9"]', "line 70002 .* not valid Unicode"),
        ("x.txt", "東京は\n大きい".encode("utf-16-le"), "UTF-16"),
        ("x.txt", "一一\n一".encode("utf-16-le"), "UTF-16"),
        ("x.json", "[\n" + '"a",\n' * 70_000 + "]", "line 70002 .* not JSON"),
        ("x.json", '["a",\n"b"', "line 2 .* not JSON"),
        ("x.json", '["a"]\n["b"]', "line 2 .*more follows the array"),
        ("x.json", '["a", {"text": "b"}]', "item 2 .* has the keys"),
        ("x.json", "[" * 100_000, "not JSON"),
        ("x.json", '["a",\n' + "1" * 5000 + "]", "line 2 .* not JSON .* digits"),
        ("x.json", '{"Prompt": "a", "PROMPT": "b"}', "two spellings"),
        ("x.jsonl", '{"messages": "hi"}', '"messages" of line 1 .* must be a list'),
        ("x.json", "[]", "no prompts"),
        ("x.csv", "prompt\n", "no prompts"),
        ("x.csv", "id,prompt\n1,Hello, world", "line 2 .* more cells"),
        ("x.csv", "prompt,\nHello, world", "line 2 .* more cells"),
        ("x.csv", 'id,prompt\n1,"a\nb"\n2,"open\n3,c', "line 4 .* unclosed quote"),
        ("x.csv", "id,prompt\n1,a\nTotal,", "line 3 .* no prompt"),
        ("x.csv", "id,prompt\n1,a\n\ufeffid,Prompt\n2,b", "line 3 .* repeats the header"),
        ("x.csv", "prompt,Prompt\na,b", "twice"),
        ("x.csv", 'prompt,max_tokens\na,"1,200"', "line 2 .* thousands"),
        ("x.csv", "prompt,top_p\na,#DIV/0!", "top_p on line 2"),
        ("x.csv", "prompt,stop\na,['x']", "must be JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_fault_is_named(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "content", "form", "expected"),
    [
        ("a.csv", "prompt\nPrompt, please\nhello\n", None, ["Prompt, please", "hello"]),
        ("a.csv", "prompt\nquick,prompt,fast\nhello\n", None, ["quick,prompt,fast", "hello"]),
        ("a.txt", "hello\r\nworld\r\n\x1a", None, ["hello", "world"]),
        ("a.csv", "prompt,id\na,1\n\x1a", None, ["a"]),
        ("a.json", '["a"]\x1a', None, ["a"]),
        ("a.json", '[{"role": "judge", "content": "x", "prompt": "a"}]', None, ["a"]),
        ("a.tsv", 'id\tprompt\n1\t"Hello" she said\n2\t"b', "tsv", ['"Hello" she said', '"b']),
    ],
)
def test_look_alikes_of_headers_quotes_and_prompts(read, name, content, form, expected):
    assert texts(read(name, content, form)) == expected


def test_whole_numbers_in_json_may_have_a_decimal_point(read):
    written = {"max_tokens": 20.0, "seed": 1e3, "stop_token_ids": [3.0], "temperature": 1.0, "n": 1.5, "top_k": 1e30}
    [entry, ids] = read("a.jsonl", json.dumps({"prompt": "a", "id": 1.0} | written) + "\n[5.0, 6.0]\n")
    assert repr(entry.sampling) == repr(written | {"max_tokens": 20, "seed": 1000, "stop_token_ids": [3]})
    assert repr((entry.extras, ids.prompt)) == repr(({"id": 1.0}, {"prompt_token_ids": [5, 6]}))


def test_an_array_keeps_every_value_that_python_writes(read):
    extras = {"gap": float("nan"), "least": float("-inf"), "id": 2**70, "score": 0.1, "cut": "\ud83d and \udc00"}
    [entry] = read("a.json", json.dumps([{"prompt": "a"} | extras]))
    assert repr(entry.extras) == repr(extras)


def test_cells_become_settings(read):
    rows = [
        ["Prompt", "Max tokens", "temperature", "ignore-eos", "seed", "stop", "messages", "Zip"],
        [" two\r\n\r\nlines ", "5.0", "0,7", "TRUE", 2**63 + 1, "\n", "", "01234"],
        ["", "", "", "", "", '["a", "b"]', json.dumps(HELLO), ""],
        ["007", "1.000"],
    ]
    first, second, third = read("a.csv", table(rows, delimiter=";"))
    assert (first.line, first.prompt, first.extras) == (2, {"prompt": " two\n\nlines "}, {"Zip": "01234"})
    assert first.sampling == {
        "max_tokens": 5,
        "temperature": 0.7,
        "ignore_eos": True,
        "seed": 2**63 + 1,
        "stop": ["\n"],
    }
    assert (second.line, second.messages, second.sampling) == (6, HELLO, {"stop": ["a", "b"]})
    assert third.prompt == {"prompt": "007"}
    assert (type(first.sampling["max_tokens"]), type(third.sampling["max_tokens"])) == (int, float)


@pytest.mark.parametrize("indent", [None, 2])
def test_a_list_of_ids_or_of_messages_is_one_prompt(read, indent):
    assert [entry.messages for entry in read("a.json", json.dumps(HELLO * 2, indent=indent))] == [HELLO * 2]
    ids = list(range(20_000))
    assert [entry.prompt for entry in read("a", json.dumps(ids, indent=indent))] == [{"prompt_token_ids": ids}]
    entries = read("a.json", json.dumps([HELLO, [5, 6]], indent=indent))
    assert [(entry.line, entry.messages) for entry in entries] == [(1, HELLO), (2, None)]


def test_what_is_not_used_gets_one_warning(read, capsys):
    read("a.csv", FILES["title.csv"])
    entries = read("a.jsonl", '{"prompt": "a", "Seed": 1}\n' * 3)
    assert entries[0].extras == {"Seed": 1}
    skipped, respelled = capsys.readouterr().err.splitlines()
    assert "line 3" in skipped and '"seed"' in respelled


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(max_size=3), values, max_size=3),
    max_leaves=5,
)


@settings(max_examples=60)
@given(st.lists(VALUES, max_size=5), st.integers(1, 9), st.sampled_from([None, 1]))
def test_an_array_reads_as_json_does_wherever_its_chunks_end(values, size, indent):
    text = json.dumps(values, indent=indent)
    chunks = (text[start : start + size] for start in range(0, len(text), size))
    items = json_files.array_items(types.SimpleNamespace(name="a", chunks=lambda: chunks))
    assert [value for value, _ in items] == values


def peak_bytes(path):
    tracemalloc.start()
    try:
        with open_source(str(path)) as opened:
            for _ in read_entries(opened, None):
                pass
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return peak


@pytest.mark.parametrize("form", FORMATS)
def test_memory_does_not_follow_the_file(tmp_path, form):
    prompts = ["word " * 1000] * 2000
    content = {
        "text": "\n".join(prompts),
        "jsonl": "\n".join(map(json.dumps, prompts)),
        "json": json.dumps(prompts),
        "csv": "\n".join(["prompt", *prompts]),
        "tsv": "\n".join(["prompt", *prompts]),
    }[form]
    (tmp_path / f"a.{form}").write_text(content)
    assert peak_bytes(tmp_path / f"a.{form}") < len(content) / 4


@pytest.mark.parametrize(
    ("form", "start", "unit"),
    [("text", "", "a"), ("jsonl", '"', "a"), ("json", '["', "a"), ("json", "[", "1,"), ("csv", 'prompt\n"', "a\n")],
)
def test_an_endless_entry_is_refused(monkeypatch, form, start, unit):
    for module in (source, json_files, csv_files):
        monkeypatch.setattr(module, "MAX_ENTRY_CHARS", 100_000)
    stream = io.BytesIO((start + unit * 2_000_000).encode())
    monkeypatch.setattr("sys.stdin", types.SimpleNamespace(buffer=stream))
    with open_source("-") as opened, pytest.raises(ValueError, match="more than 100,000 characters"):
        list(read_entries(opened, form))
    assert stream.tell() < 400_000


def test_a_cell_may_be_longer_than_the_csv_modules_default(read):
    assert texts(read("a.csv", table([["id", "prompt"], [1, "a" * 200_000]]))) == ["a" * 200_000]
