"""Files as people save them give the clean file's tokens, or a message that names the cause."""

import codecs
import csv
import datetime
import gzip
import io
import json
import lzma
import tracemalloc

import datasets
import pyarrow.feather
import pyarrow.parquet
import pytest

from gloam_worker.files import json_rows, plain_text
from gloam_worker.files.rows import LONGEST_ROW
from worker_helpers import TOOLS, assistant, call, chat, tool, user

ROWS = [
    {"instruction": "Dusk; or dawn?", "output": 'It\'s "黄昏", 🌆.\nTruly.'},
    {"instruction": " Why?", "output": "Tilt."},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=ROWS, header=("instruction", "output"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def parquet(rows):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data, row_group_size=1)
    return data.getvalue()


TEXTS = {
    "lines.jsonl": LINES,
    "lines.json": "\n \n" + LINES.replace("\n", "\n\n"),
    "array.json": json.dumps(ROWS),
    "indented.JSON": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "objects.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped.json": LINES.replace('{"instruction"', '{"tags": [\n], "instruction"'),
    "commas.csv": table(),
    "semicolons.CSV": "\n;\n;\n" + table(delimiter=";") + ";\n",
    "tabs.tsv": table(delimiter="\t", header=("Instruction ", "OUTPUT")),
    "joined.csv": table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
    "padded.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
}
SAVINGS = {
    "utf-8": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: codecs.BOM_UTF32_LE + text.encode("utf-32-le"),
    "xz under the plain name": lambda text: lzma.compress(text.encode()),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
}


def ids(answer):
    assert answer.result
    return [row["input_ids"] for row in answer.rows]


@pytest.mark.parametrize("name", TEXTS)
def test_a_format_however_it_was_saved(glm, name):
    clean = ids(glm.tokenize(*ROWS))
    for saving, save in SAVINGS.items():
        assert ids(glm.tokenize_bytes(save(TEXTS[name]), name + ".gz" * (saving == "gzip"))) == clean, saving


@pytest.mark.parametrize(("name", "lines"), [("indented.JSON", [2, 6]), ("semicolons.CSV", [5, 7])])
def test_a_row_is_known_by_the_line_on_which_it_starts(glm, name, lines):
    assert [row["line"] for row in glm.tokenize_bytes(TEXTS[name].encode(), name).rows] == lines


def test_a_repeated_header_is_counted(glm):
    notes = glm.tokenize_bytes(TEXTS["joined.csv"].encode(), "joined.csv").notes
    assert notes[0] == "passed over 1 line with the header again"


@pytest.mark.parametrize(
    ("name", "text", "rows"),
    [
        ("d.tsv", 'text\nDusk, then "night".\n', [{"text": 'Dusk, then "night".'}]),
        ("d.csv", 'text\n"Sound, text, film"\n', [{"text": "Sound, text, film"}]),
        ("d.csv", "kind,text\ntext,Dusk\n", [{"text": "Dusk"}]),
        ("d.csv", 'text,n\n"Dusk,\nnight",1\n', [{"text": "Dusk,\nnight"}]),
        ("d.txt", "Of sound, text, and all that the night may hold.\n\tDusk.\n", None),
        ("d.txt", "Speech, text, and images\n\nWe study sound,\ntext, and film.\n", None),
        ("d.tsv", "text\tcost (a,b)\nDusk\t1\n", [{"text": "Dusk"}]),
        ("d.txt", "[1] Dusk\n{sic}\n", None),
    ],
)
def test_what_only_resembles_a_title_or_a_row_is_text(glm, name, text, rows):
    assert ids(glm.tokenize_bytes(text.encode(), name)) == ids(glm.tokenize(*(rows or [{"text": text.strip()}])))


def test_an_array_reads_the_same_wherever_its_chunks_end(glm, monkeypatch):
    rows = [{"text": "🌆\\", "n": [-1.5e-3, True, None]}] * 3
    clean = ids(glm.tokenize(*rows))
    for chunk in range(1, 70):
        monkeypatch.setattr(json_rows, "_CHUNK", chunk)
        assert ids(glm.tokenize_bytes(json.dumps(rows).encode())) == clean


def test_cells_may_hold_json(glm):
    row = chat(user("Q"), assistant("A"), tools=TOOLS)
    data = table([{key: json.dumps(value) for key, value in row.items()}], header=row)
    assert ids(glm.tokenize_bytes(data.encode(), "chats.csv")) == ids(glm.tokenize(row))


def test_parquet_does_not_lend_a_call_the_arguments_of_another(glm):
    calls = [call({"city": "Oslo"}), call({"days": 2})]
    rows = [chat(user("Q"), assistant(None, tool_calls=[each]), tool(None)) for each in calls]
    assert ids(glm.tokenize_bytes(parquet(rows), "chats.parquet")) == ids(glm.tokenize(*rows))


def test_arrow_in_its_file_format(glm, tmp_path):
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(ROWS), tmp_path / "d.arrow")
    assert ids(glm.tokenize_file(tmp_path / "d.arrow")) == ids(glm.tokenize(*ROWS))


def test_the_json_type_is_parsed_at_any_depth_and_keeps_its_nulls(glm, tmp_path):
    calls = [call({"city": None}), call({"days": [2]})]
    rows = [chat(user("Q"), assistant("", tool_calls=[each]), tools=TOOLS) for each in calls]
    function = {"name": datasets.Value("string"), "arguments": datasets.Json()}
    tool_calls = datasets.List({"type": datasets.Value("string"), "function": function})
    message = {"role": datasets.Value("string"), "content": datasets.Json(), "tool_calls": tool_calls}
    for messages in (datasets.List(message), datasets.List(datasets.Json()), datasets.Json()):
        features = datasets.Features(messages=messages, tools=datasets.List(datasets.Json()))
        written = datasets.Dataset.from_list(rows, features=features)
        written.to_parquet(tmp_path / "d.parquet")
        written.to_json(tmp_path / "d.json")
        written.save_to_disk(tmp_path / "saved")
        for name in ("d.parquet", "d.json", "saved/data-00000-of-00001.arrow"):
            assert ids(glm.tokenize_file(tmp_path / name)) == ids(glm.tokenize(*rows)), (name, messages)


def test_a_text_file_is_one_document_unless_it_is_very_long(glm, monkeypatch):
    data = b"One.\r\nTwo.\r\n\r\nThree.\r\n"
    assert ids(glm.tokenize_bytes(data, "book.txt")) == ids(glm.tokenize({"text": "One.\nTwo.\n\nThree."}))
    monkeypatch.setattr(plain_text, "_PART", 8)
    answer = glm.tokenize_bytes(data, "book.txt")
    assert ids(answer) == ids(glm.tokenize({"text": "One.\nTwo."}, {"text": "Three."}))
    assert "parted" in answer.notes[0]


@pytest.mark.parametrize(
    ("name", "data", "complaint"),
    [
        ("d.csv", "text\nok\ncafé\n".encode("cp1252"), ":3: the byte 0xe9 is not UTF-8"),
        ("d.csv", b"Frage;Antwort\nQ;A\n", "--columns"),
        ("d.csv", b"text,text\na,b\n", ":1: two columns"),
        ("d.csv", b"instruction,output\nQ,Yes, truly\n", ":2: the row has 3 cells"),
        ("d.csv", b"instruction,output\nQ,Yes\ntruly\n", ":3: the row has 1 cell "),
        ("d.csv", b'instruction,output\nQ,"Yes\nQ,No\n', ":2: not valid CSV"),
        ("d.csv", b"instruction,output\nQ,\n", ":2: a row needs"),
        ("d.csv", b"instruction,output\nQ,#NAME?\n", "spreadsheet"),
        ("d.csv", b"My answers,\ninstruction,output\nQ,A\n", ":1: 'My answers,' is not a header"),
        ("d.csv", b"Text,\ninstruction,output\nQ,A\n", ":1: this looks like a title, and line 2"),
        ("d.csv", b"Text\n\ninstruction;output\nQ;A\n", ":1: this looks like a title, and line 3"),
        ("d.csv", b"Text,June\ninstruction,output\nQ,A\n", ":1: this looks like a title"),
        ("d.tsv", b'instruction\toutput\nQ\t"A\nQ\tA\n\nQ\t12"\n', ":2: not valid CSV (a quote joins 4 lines"),
        ("d.tsv", b'instruction\toutput\n"Hi" he said\tA\n', ":2: not valid CSV"),
        ("d.txt", LINES.encode(), "rows of JSON"),
        ("d.txt", json.dumps(ROWS, indent=2).encode(), "rows of JSON"),
        ("d.txt", table(delimiter="\t").encode("utf-16"), "a table"),
        ("d.txt", b"Mine\n" + table(delimiter=";").encode(), "a table"),
        ("d.txt", f"```json\n{json.dumps(ROWS, indent=2)}\n```".encode(), "rows of JSON"),
        ("d.txt", json.dumps([[user("Q"), assistant("A")]]).encode(), "rows of JSON"),
        ("d.txt", table([{"m": json.dumps([user("Q")])}], header=["messages"]).encode(), "a table"),
        ("d.txt", b"instruction, output\nQ, A\n", "a table"),
        ("d.md", b"# Dusk\n", "as .txt"),
        ("d.parquet", parquet([chat(assistant("", tool_calls=[call({"on": datetime.date(2024, 5, 1)})]))]), "date"),
        ("d.txt", b"Frage\tAntwort\nQ\tA\n", "a table"),
        ("d.json", b'[{"text": "a"},\n]', ":2: not valid JSON (Unexpected symbol ']'"),
        ("d.json", b'[{"text": "a"}\n{"text": "b"}]', ":2: not valid JSON (Unexpected symbol '{'"),
        ("d.json", b'[{"text": "a"}', ":1: not valid JSON (Incomplete"),
        ("d.json", b'[{"text": "a', ":1: not valid JSON (Incomplete"),
        ("d.json", b'[{"text": "a"}]\n[{"text": "b"}]', ":2: not valid JSON (Additional data"),
        ("d.json", b'[\n{"text": "a", "text": "b"}]', ':2: not valid JSON (the key "text" appears twice'),
        ("d.json", b'[{"text": "a", "n": NaN}]', ":1: not valid JSON"),
        ("d.json", b'[{"text": "a", "n": ' + b"[" * 100 + b"]" * 100 + b"}]", "100 levels"),
        ("d.json", b'[[{"text": "a"}]]', ":1: a row must be one JSON object"),
        ("d.json", b'[[], {"text": "a"}]', ":1: a row must be one JSON object"),
        ("d.json", b'[{"text": "a"}, {"text": 1}]', ":1 (row 2): "),
        ("d.jsonl", b"{'text': 'a'}", "double quotes"),
        ("d.jsonl", b'// mine\n{"text": "a"}', "no comments"),
        ("d.jsonl", b'{"text": "a", "n": ' + b"[" * 100 + b"]" * 100 + b"}", "100 levels"),
        ("d.jsonl", LINES.encode("utf-16")[:-1], "cut short"),
        ("d.jsonl.gz", gzip.compress(LINES.encode())[:-9], "cut short"),
        ("d.parquet", parquet(ROWS)[:-9], "cut short"),
        ("d.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("d.xlsx", b"PK\x03\x04", "save the sheet as CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(glm, name, data, complaint):
    error = glm.tokenize_bytes(data, name).error
    assert error.startswith(str(glm.dataset.with_name(name)))
    assert complaint in error


@pytest.mark.parametrize(
    ("name", "start", "filling"),
    [("d.jsonl", b'{"text": "', b"a"), ("d.json", b'[\n{"text": "', b"a"), ("d.csv", b'text\n"', b"a" * 1023 + b"\n")],
    ids=["lines", "array", "table"],
)
def test_an_endless_row_is_refused_without_being_held(glm, name, start, filling):
    block = gzip.compress(filling * (LONGEST_ROW // len(filling)), compresslevel=1)
    tracemalloc.start()
    error = glm.tokenize_bytes(gzip.compress(start) + block * 64, name + ".gz").error
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "16,777,216 characters" in error
    assert peak < 8 * LONGEST_ROW  # of 64 times as much
