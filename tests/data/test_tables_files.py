"""Text files as people save them give the rows of a clean file, or a message that names the cause."""

import csv
import gzip
import io
import json
import tracemalloc

import pandas as pd
import pytest
import tiny
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import ByT5Tokenizer

from wholebatch.data.questions import read_questions, tokenise_questions
from wholebatch.data.tables import as_text, limits, read_table
from wholebatch.errors import InputError, Notice

pytestmark = pytest.mark.filterwarnings("ignore::wholebatch.errors.Notice")

ROWS = [
    {"query": "Café, “naïve”; €5?", "answer": 'two\nlines, "quoted"'},
    {"query": "NA", "answer": "007"},
    {"query": "None", "answer": "1.50"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
quick = settings(
    max_examples=60, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def delimited(rows=ROWS, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(str(tmp_path / name))

    return read


@pytest.mark.parametrize(("name", "text"), [("a.CSV", delimited()), ("a.jsonl", LINES), ("a.json", json.dumps(ROWS))])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_line_ends_and_gzip(read, name, text, encoding):
    clean = read(name, text)
    for end in ["\r\n", "\r"]:
        usual = "mac_roman" if (encoding, end) == ("cp1252", "\r") else encoding  # Only old Macs end lines so.
        assert list(read(name, text.replace("\n", end).encode(usual))) == ROWS
    packed = read(name + ".gz", gzip.compress(text.encode(encoding)))
    assert list(packed) == ROWS
    assert packed.fingerprint == clean.fingerprint


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "above",
    [
        "",
        "\n\n",
        "Pairs\n",
        "Pairs{0}\n{0}\n",
        "Exported:{0}today\n\n",
        "sep={0}\n",
        "Export, März\n",
        "Question\n",
        "Question, answer pairs\n",
        "Kind:{0}question\n",
    ],
)
def test_delimiters_titles_and_empty_rows(read, delimiter, above):
    above = above.format(delimiter)
    table = read("a.csv", above + delimited(delimiter=delimiter) + f"\n{delimiter}\n")
    assert list(table) == ROWS
    assert table.where(1).endswith(f"a.csv, line {4 + above.count(chr(10))}")


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ('text\n"a, b"\nc; d\ne\n', [{"text": "a, b"}, {"text": "c; d"}, {"text": "e"}]),
        ("text\nGo; now.\nStay; here.\n", [{"text": "Go; now."}, {"text": "Stay; here."}]),
        ("text\nYes, go\nNo, stay\n", [{"text": "Yes, go"}, {"text": "No, stay"}]),
        ("My notes\n\ntext\na\n", [{"text": "a"}]),
        ('My notes\n""\ntext\na\n', [{"text": "a"}]),
        ("# Saved: today\ntext\na\n", [{"text": "a"}]),
        (",text\n0,a\n", [{"column 1": "0", "text": "a"}]),
        ("text,kind\nquestion,answer\n", [{"text": "question", "kind": "answer"}]),
        ("text\nRead, answer, go\n", [{"text": "Read, answer, go"}]),
        ("a,b\n1\0,2\n", [{"a": "1\0", "b": "2"}]),
        ('a, b\n1, "2, 3"\n', [{"a": "1", "b": "2, 3"}]),
        ("a,b\n 1, 2\n", [{"a": " 1", "b": " 2"}]),
        ("a;b\nx, y;0,5\nz, w;1,5\n", [{"a": "x, y", "b": "0,5"}, {"a": "z, w", "b": "1,5"}]),
        (",a,b,,\n0,1,2,,\n", [{"column 1": "0", "a": "1", "b": "2"}]),
        ('a\tb\n"Call me\t1\n2\tis 3"\n', [{"a": '"Call me', "b": "1"}, {"a": "2", "b": 'is 3"'}]),
        ('a\tb\n1\t"if x:\n\ty"\n', [{"a": "1", "b": "if x:\n\ty"}]),
        ("a,b,c\n1,2\n", [{"a": "1", "b": "2", "c": ""}]),
        ("a,b\n1,2\n\ufeffa,b\n3,4\n", [{"a": "1", "b": "2"}, {"a": "3", "b": "4"}]),
        ('a\tb\n"Hi" he said\t"open\nc\td\n', [{"a": '"Hi" he said', "b": '"open'}, {"a": "c", "b": "d"}]),
    ],
)
def test_csv_shapes(read, content, rows):
    assert list(read("a.csv", content)) == rows


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(ROWS, indent=2),
        json.dumps({"data": ROWS}),
        json.dumps({"version": 1, "data": ROWS}),
        json.dumps({"pairs": ROWS, "meta": {"data": [{}]}}, indent=2),
        '{"data": [\n' + ",\n".join(map(json.dumps, ROWS)) + "\n]}",
        *(pd.DataFrame(ROWS).to_json(orient=x) for x in ["columns", "index", "split", "records"]),
        pd.DataFrame(ROWS).to_json(orient="table", index=False),
        pd.DataFrame(ROWS, index=[7, 2, 5]).to_json(indent=2),
        *(pd.DataFrame(ROWS, index=["x", "y", "z"]).to_json(orient=x) for x in ["columns", "index"]),
        json.dumps({"rows": ROWS}, indent=1),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        "\n" + LINES.replace("\n", "\n \n") + "{}",
    ],
)
def test_json_layouts(read, content):
    assert list(read("a.jsonl", content)) == ROWS


TURNS = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


@pytest.mark.parametrize(
    "row", [{"messages": TURNS}, {"query": "a", "items": ROWS}, {"prompt": TURNS[0], "completion": TURNS[1]}]
)
def test_one_row_is_not_taken_for_a_wrapper(read, row):
    assert list(read("a.json", json.dumps(row))) == list(read("a.json", json.dumps(row, indent=1))) == [row]


def test_bare_lists_of_turns_and_of_texts(read):
    for content in [f"{json.dumps(TURNS)}\n" * 2, json.dumps([TURNS] * 2, indent=1)]:
        assert list(read("a.json", content)) == [{"messages": TURNS}] * 2
    assert list(read("a.json", '["a", "b"]')) == [{"text": "a"}, {"text": "b"}]


def test_a_txt_file_is_a_corpus_unless_it_is_a_table(read):
    lines = ["Dear all, hello", "Question", '  "Is it, then?', "[1, 2]", "\tSo it is."]
    assert list(read("a.txt", "\r\n\r\n".join(lines))) == [{"text": line} for line in lines]
    assert list(read("a.txt", delimited(delimiter="\t").encode("utf-16"))) == list(read("a.txt", LINES)) == ROWS
    assert read("a.txt", "subject\treply\na\tb\n").columns == ["subject", "reply"]


def test_json_rows_keep_their_own_shapes_and_spelling(read):
    table = read("a.jsonl", '{"pos": 1.50}\n{"pos": ["a", {"b": [1]}], "neg": "2020-01-01"}\n')
    assert as_text(table[0]["pos"], "pos") == "1.50"
    assert list(table) == [{"pos": 1.5, "neg": None}, {"pos": ["a", {"b": [1]}], "neg": "2020-01-01"}]


@quick
@given(
    st.lists(st.tuples(*[st.text('ab ,;|\t"\né', max_size=8).filter(str.strip)] * 2), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
)
def test_whatever_csv_writes_is_read_back(read, pairs, delimiter):
    rows = [{"query": query, "answer": answer} for query, answer in pairs]
    try:
        assert list(read("a.csv", delimited(rows, delimiter))) == rows
    except InputError as error:
        assert "each look like a row" in str(error) and any("\t" in a + b and "\n" in a + b for a, b in pairs)


@quick
@given(
    st.lists(
        st.recursive(st.none() | st.booleans() | st.floats(-9, 9) | st.text(), st.lists, max_leaves=5), min_size=1
    ),
    st.sampled_from([None, 1]),
)
def test_whatever_json_writes_as_an_array_is_read_back(read, values, indent):
    rows = [{"id": 1, "value": value} for value in values]
    assert list(read("a.json", json.dumps(rows, indent=indent))) == rows


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Jak zmienić hasło", "cp1250"),
        ("привет и здравствуйте", "cp1251"),
        ("안녕하세요", "cp949"),
        ("Şifremi nasıl değiştiririm", "cp1254"),
        ("Où est la bibliothèque? À côté de l'école.", "mac_roman"),
    ],
)
def test_other_code_pages(read, text, encoding):
    assert list(read("a.csv", f"text\n{text}\n".encode(encoding))) == [{"text": text}]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(read, encoding):
    assert read("a.csv", ("text\n" + "plain words " * 200_000 + "\nA café’s “menu”").encode(encoding))[1] == {
        "text": "A café’s “menu”"
    }


@pytest.mark.parametrize("delimiter", ",;\t")
def test_questions_need_no_header(tmp_path, delimiter):
    (tmp_path / "a.csv").write_text("2 + 2?,3,4,B\n".replace(",", delimiter))
    assert list(read_questions(str(tmp_path / "a.csv"))) == [
        {"question": "2 + 2?", "choices": ["3", "4"], "answer": "B"}
    ]


def test_a_finished_prompt_is_the_same_question(tmp_path):
    shots = "On sums.\n\n1 + 1?\nA. 2\nB. 3\nAnswer: A\n\n2 + 2?"
    finished = {"input": f"{shots}\nA. 3\nB. 4\nor so\nC. 5\nAnswer:", "output": "B", "subject": "sums"}
    rows = [finished, {"question": shots, "choices": ["3", "4\nor so", "5"], "answer": 1}]
    tables = [read_questions(tiny.write(tmp_path / f"{at}.jsonl", [row])) for at, row in enumerate(rows)]
    first, second = (tokenise_questions(table, ByT5Tokenizer(), 999).to_list() for table in tables)
    assert first == second and len(first[0]["letters"]) == 3


def test_the_columns_flag_finds_a_header_under_a_title(tmp_path):
    (tmp_path / "a.csv").write_text("Tickets,March\nsubject,reply\na,b\n")
    table = read_table(str(tmp_path / "a.csv"), columns="prompt=Subject,completion=reply")
    assert list(table) == [{"subject": "a", "reply": "b"}]


@pytest.mark.parametrize(
    ("name", "content", "fingerprint"),
    [
        ("a.json", json.dumps({"data": ROWS}, indent=1), "e931d2565bf74947c8cfb29aeaee7043"),
        ("a.json", ",\n".join(json.dumps(row, indent=2) for row in ROWS), "302208e3b5cf9c64720f7f0f35db3aef"),
        ("a.jsonl", LINES + '{"cut\n{}\n', "8ebb3be89c45ca2cf18a350ac202c258"),
        ("a.tsv", delimited(delimiter="\t").encode("cp1252"), "2203aaeb326363df76046a7f153aed4a"),
    ],
    ids=["wrapped", "indented", "damaged", "tsv"],
)
def test_fingerprints_are_those_that_stored_runs_hold(read, name, content, fingerprint):
    assert read(name, content).fingerprint == fingerprint


def test_guesses_are_announced(read):
    with pytest.warns(Notice, match="Windows-1252"):
        read("a.csv", delimited().encode("cp1252"))
    with pytest.warns(Notice, match="header is taken from line 2"):
        read("b.csv", "Pairs\n" + delimited())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "has no rows"),
        ("a.csv", "a,b\n", "has no rows"),
        ("a.json", "[]", "has no rows"),
        ("a.csv", "a,a\n1,2\n", "line 1: the header names 'a' 2 times"),
        ("a.csv", "a,b\n1,2\n1,2,3\n", "line 3: it has 3 cells"),
        ("a.csv", 'a,b\n1,2\n1,"2\n3,4\n', "lines 3 to 4: its quotes"),
        ("a.csv", "a,b\né,é\n".encode() + b"\xe9,x\n", "line 3: it holds bytes of another encoding"),
        ("a.csv", b"PK\x03\x04\0\0", "Excel"),
        ("a.csv", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a text file"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-12], "file ended"),
        ("a.jsonl", '{"a": "cut\n{"a": 1}\n', "line 1: it is not valid JSON"),
        ("a.jsonl", '{"a": 1}\n{"a": 1, "a": 2}\n', "line 2: the key 'a' occurs twice"),
        ("a.jsonl", "a,b\n1,2\n", "no readable row"),
        ("a.jsonl", '[\n{"a": 1}]\n[{"a": 2}]\n', "line 2: more follows"),
        ("a.tsv", 'a\tb\n1\t"Call me\n2\tx\n3\tis 3"\n4\ty\n', "line 2: a quoted cell spans lines"),
        ("a.json", '[{"a": 1},\n{"a":\n oops}]', "line 3: it is not valid JSON"),
        ("a.json", '[{"a": 1}\n{"a": 2}]', "line 1: a comma is missing"),
        ("a.json", '[{"a": 1},\n', "ends before the array"),
        ("a.json", '[{"a": 1}, 2]', "line 1, item 2: it should be an object"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_faults_name_the_file_and_the_cause(read, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        list(read(name, content))


def test_column_limit(read):
    assert len(read("a.jsonl", json.dumps(dict.fromkeys(range(limits.COLUMNS), 1))).columns) == limits.COLUMNS
    with pytest.raises(InputError, match="line 1: there are more than the limit of 10,000 columns"):
        read("a.jsonl", json.dumps(dict.fromkeys(range(limits.COLUMNS + 1), 1)))


@pytest.mark.parametrize("wrap", ["{}", "[{}]"])
def test_nesting_limit(read, wrap):
    def nested(depth):
        return wrap.format('{"a":' * depth + "1" + "}" * depth)

    assert len(read("a.json", nested(limits.NESTING))) == 1
    for depth in [limits.NESTING + 1, 100_000]:
        with pytest.raises(InputError, match="nested deeper"):
            read("a.json", nested(depth))


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.jsonl", '{"a": "', "xx"), ("a.csv", 'a,b\n1,"', "x" * 99 + "\n")],
    ids=["jsonl", "csv"],
)
def test_a_huge_row_is_refused_without_being_held(read, monkeypatch, name, start, filler):
    monkeypatch.setattr(limits, "ROW_SIZE", 1_000_000)
    content = gzip.compress(start.encode()) + gzip.compress((filler * (10**6 // len(filler))).encode()) * 60
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"line \d: the row is over the limit of 1 MB"):
            read(name + ".gz", content)
        assert tracemalloc.get_traced_memory()[1] < 30_000_000
    finally:
        tracemalloc.stop()
