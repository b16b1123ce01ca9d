"""Sources, roles, cells and conversion. How text files are read is in test_tables_files.py."""

import gzip
import io
import json
import os
import pickle
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import List, Value
from PIL import Image

from wholebatch.data.tables import BadRow, as_flag, as_items, as_list, as_number, as_text, limits, read_table
from wholebatch.errors import InputError, Notice

TEXT = {"text": Value("string")}
USUAL = {"query": ["query", "question"], "positive": ["positive", "answer"], "negative": ["negative"]}


@pytest.fixture(autouse=True)
def private_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("wholebatch.errors._said", set())


def save(name, *rows):
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    with open(name, "w") as file:
        file.writelines(json.dumps({"text": row} if isinstance(row, str) else row) + "\n" for row in rows)
    return name


def texts(source, **options):
    return [row["text"] for row in read_table(source, **options)]


def copy_text(row):
    return {"text": as_text(row["text"], "text")}


def test_globs_and_lists_join_files_in_order():
    save("d/part-10.jsonl", "c")
    save("d/part-2.jsonl", "a", "b")
    save("other.jsonl", {" Text": "d", "more": 1})
    table = read_table("d/*.jsonl, other.jsonl")
    assert table.columns == ["text", "more"]
    assert list(table) == [{"text": "a"}, {"text": "b"}, {"text": "c"}, {"text": "d", "more": 1}]
    assert list(map(str, table.files)) == ["d/part-2.jsonl", "d/part-10.jsonl", "other.jsonl"]
    assert table.where(2) == "d/part-10.jsonl, line 1"
    assert [table.folder(2).name, table.folder(3)] == ["d", table.folder(2).parent]


@pytest.mark.parametrize("layout", ["d/{}.jsonl", "d/{}/0.jsonl", "d/data/my_{}-00000-of-00001.JSONL"])
def test_folder_splits(layout):
    save(layout.format("train"), "train")
    with pytest.raises(InputError, match="no validation, dev or test split, only train"):
        read_table("d", split="eval")
    for name in ["test", "dev", "validation"]:
        save(layout.format(name), name)
        assert texts("d", split="eval") == [name]
    assert texts("d") == ["train"]
    assert texts("d::test") == ["test"]


def test_folder_without_splits_is_read_whole():
    save("d/contest.jsonl", "a")
    save("d/latest.jsonl", "b")
    save("d/.ipynb_checkpoints/latest.jsonl", "hidden")
    assert texts("d") == texts("d", split="eval") == ["a", "b"]
    save("d/latest.json", "b")
    with pytest.raises(InputError, match="the same data twice"):
        read_table("d")


@pytest.mark.parametrize("source", ["d", "d/locked", "d/locked/b.jsonl", "d/locked/*.jsonl"])
def test_a_folder_that_cannot_be_entered_is_named(source, tmp_path):
    save("d/a.jsonl", "a")
    save("d/locked/b.jsonl", "b")
    tmp_path.chmod(0o755)
    os.chmod("d/locked", 0)
    user = os.geteuid()
    os.seteuid(user or 65534)  # Root may enter any folder.
    try:
        with pytest.raises(InputError, match=r"Cannot read d/locked.*Permission denied"):
            read_table(source)
    finally:
        os.seteuid(user)
        os.chmod("d/locked", 0o755)


def test_saved_data_sets():
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ["train", "test"]}
    datasets.DatasetDict(splits).save_to_disk("d")
    assert [texts("d"), texts("d", split="eval"), texts("d/test")] == [["train"], ["test"], ["test"]]
    assert read_table("d").files == list(Path("d/train").absolute().glob("*.arrow"))
    assert read_table("d").fingerprint != read_table("d/test").fingerprint


def test_configurations_go_through_load_dataset(tmp_path):
    card = "---\nconfigs:\n"
    for config in "ab":
        card += f"- config_name: {config}\n  data_files:\n"
        for split in ["train", "test"]:
            card += f"  - split: {split}\n    path: {config}-{split}.jsonl\n"
            save(f"d/{config}-{split}.jsonl", f"{config} {split}")
    (tmp_path / "d/README.md").write_text(card + "---\n")
    assert texts("d:b") == ["b train"]
    assert texts("d:a", split="eval") == texts("d:a:test") == ["a test"]
    with pytest.raises(InputError, match=r"d:c is not a file.*not found"):
        read_table("d:c")


def test_only_a_hub_name_reaches_the_hub(monkeypatch):
    calls = []
    stored = {"train": datasets.Dataset.from_dict({"text": ["a"]})}
    monkeypatch.setattr(datasets, "load_dataset", lambda *args: calls.append(args) or stored)
    save("d/train.jsonl", "a")
    for source in ["x.csv", "x/y.JSONL.gz", "./x", "/x/y", "d/x", "a/b/c", "x*.csv", "d/train.jsonl,x", "", "x.xlsx"]:
        with pytest.raises(InputError, match=r"does not exist|No file matches|is empty"):
            read_table(source)
    with pytest.raises(InputError, match=r"Did you mean d/train\.jsonl"):
        read_table("d/trian.jsonl")
    assert texts("owner/name-v1.5:main") == ["a"]
    assert calls == [("owner/name-v1.5", "main")]


def test_parquet_keeps_images_undecoded(tmp_path):
    png = io.BytesIO()
    Image.new("RGB", (2, 2)).save(png, "PNG")
    image = {"bytes": png.getvalue(), "path": None}
    features = datasets.Features({"text": Value("string"), "image": datasets.Image()})
    datasets.Dataset.from_dict({"text": ["007", "NA"], "image": [image] * 2}, features).to_parquet("a.parquet")
    os.rename("a.parquet", "a [1].PARQUET")
    (tmp_path / "b.parquet.gz").write_bytes(gzip.compress((tmp_path / "a [1].PARQUET").read_bytes()))
    for name in ["a [1].PARQUET", "b.parquet.gz"]:
        table = pickle.loads(pickle.dumps(read_table(name)))
        assert table[1] == {"text": "NA", "image": image}
        assert table.where(1) == f"{name}, row 2"


def test_bad_parquet(tmp_path, monkeypatch):
    pq.write_table(pa.table({"text": ["x" * 2000]}), "a.parquet")
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-20])
    with pytest.raises(InputError, match=r"Cannot read cut\.parquet"):
        read_table("cut.parquet")
    monkeypatch.setattr(limits, "ROW_SIZE", 1000)
    with pytest.raises(InputError, match="over the limit"):
        read_table("a.parquet")


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_fingerprint_follows_the_content(suffix):
    def fingerprint(name, *rows):
        name = f"{name}.{suffix}"
        save(name, *rows) if suffix == "jsonl" else pq.write_table(pa.table({"text": rows}), name)
        assert texts(name) == list(rows)
        return read_table(name).fingerprint

    assert fingerprint("a", "x", "y") == fingerprint("b", "x", "y") != fingerprint("a", "y", "x")


def test_a_hub_data_sets_fingerprint_follows_its_values_and_not_its_cache(monkeypatch):
    def fingerprint(table):
        stored = datasets.Dataset(datasets.table.InMemoryTable(table))
        monkeypatch.setattr(datasets, "load_dataset", lambda *_: {"train": stored})
        return read_table("owner/name").fingerprint

    def table(folder="/a", **changes):
        columns = {
            "text": ["ab", None, "c"],
            "turns": [[{"role": "user", "weight": 1}], [], [{"role": None, "weight": 0}, None]],
            "label": [0.5, 1.0, None],
            "image": [{"bytes": b"x", "path": None}, None, {"bytes": None, "path": f"{folder}/1.png"}],
            "when": pa.array([1, 2, None], pa.timestamp("s")),
        }
        return pa.table(columns | changes)

    wide = table("/b", text=pa.array(["ab", None, "c"], pa.large_string()), label=pa.array([0.5, 1, None], "float32"))
    rebuilt = pa.concat_tables([wide[:1], wide[1:2], wide[2:]]).select([4, 3, 2, 1, 0])
    assert fingerprint(table()) == fingerprint(rebuilt) == "c6b10548d094604e6cd6ef0716b245a6"
    turns = [[], [{"role": "user", "weight": 1}], [{"role": None, "weight": 0}, None]]
    others = [table(text=["a", None, "bc"]), table(text=["ab", "", "c"]), table(turns=turns), table(label=[0.5, 1, 0])]
    assert len({fingerprint(one) for one in [table(), table().take([2, 1, 0]), *others]}) == 6


def assigned(table, required=()):
    table.assign(lambda header: header.roles(USUAL, required))
    return table


def test_roles():
    table = read_table(save("a.jsonl", {" Question ": 1, "ANSWER": 2, "Body, long": 3}))
    assert assigned(table, ["query"])[0] == {"query": 1, "positive": 2}
    table = read_table("a.jsonl", columns="Query=answer, negative=body, long")
    assert assigned(table)[0] == {"query": 2, "negative": 3}
    assert assigned(read_table("a.jsonl", columns="ignore=answer,ignore=absent"))[0] == {"query": 1}


def test_each_file_has_its_own_columns_and_the_rest_is_listed():
    files = save("a.jsonl", {"title": "a", "answer": "b", "id": 7}), save("b.jsonl", {"question": "c", "answer": "d"})
    table = assigned(read_table(",".join(files), columns="query=title"))

    def query(row):
        row.unread.add("answer.score")
        return {"text": row["query"]}

    for _ in ("converted", "cached"):
        with pytest.warns(Notice, match=r"Not read from a.jsonl,b.jsonl: 'id', 'answer.score'\.$"):
            assert list(table.convert(query, TEXT)["text"]) == ["a", "c"]
    assert list(table.account()) == [
        "1 row of a.jsonl, with query=title, positive=answer",
        "1 row of b.jsonl, with query=question, positive=answer",
    ]


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        (None, "no column for query .*Its columns are 'title', 'answer'.*--columns query=NAME"),
        ("query=titel", "no column 'titel'.*Did you mean 'title'"),
        ("title=query", "'title' is not a role.*query, positive, negative"),
        ("title", "ROLE=COLUMN"),
        ("query=title,query=answer", "twice"),
    ],
)
def test_role_errors_say_the_fix(chosen, message):
    with pytest.raises(InputError, match=message):
        assigned(read_table(save("a.jsonl", {"title": 1, "answer": 2}), columns=chosen), ["query"])


def test_convert_equals_a_comprehension():
    table = read_table(f"{save('a.jsonl', *map(str, range(700)))},{save('b.jsonl', *map(str, range(700, 2500)))}")

    def finish(rows):
        return [row | {"ids": [row["n"]]} for row in rows]

    dataset = table.convert(
        lambda row: {"n": int(row["text"])} if int(row["text"]) % 2 else None,
        {"ids": List(Value("int32"))},
        finish=finish,
    )
    assert dataset.to_list() == [{"ids": [n], "row": n} for n in range(2500) if n % 2]
    assert len(table.convert(lambda row: None, TEXT)) == 0


def test_bad_rows_are_named_or_counted(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n\n{"other": 1}\n{"text": \n[1]\n{"text": "b"}\n')
    table = read_table("a.jsonl")
    with pytest.raises(InputError, match=r"a\.jsonl, line 3: 'text' is empty.*--skip-bad-rows"):
        table.convert(copy_text, TEXT)
    with pytest.raises(InputError, match="line 4: it is not valid JSON"):
        table[2]
    with pytest.warns(Notice) as notices:
        dataset = read_table("a.jsonl", skip_bad_rows=True).convert(copy_text, TEXT)
    first, *quoted = str(notices[0].message).splitlines()
    assert first == "Skipped 3 of 5 rows in a.jsonl as bad." and quoted[2].endswith("but is [1].")
    assert dataset.to_list() == [{"text": "a", "row": 0}, {"text": "b", "row": 4}]
    with pytest.raises(InputError, match="Every row"):
        read_table(save("b.jsonl", {"text": ["a"]}), skip_bad_rows=True).convert(copy_text, TEXT)


@pytest.mark.parametrize(
    ("read", "cell", "value"),
    [
        *[(as_text, cell, value) for cell, value in [(" NA ", " NA "), (7, "7"), (True, "true"), (b"a", "a")]],
        *[(as_number, cell, 0.125) for cell in ["0,125", " .125", "1.25e-1", 0.125]],
        *[(as_number, cell, -1234.5) for cell in ["-1.234,5", "-1,234.5", "−1 234,5"]],
        *[(as_flag, cell, True) for cell in ["TRUE", " yes", 1, "1,0", True]],
        *[(as_flag, cell, False) for cell in ["False", "no", 0.0, False]],
        *[(as_list, cell, ["a", "b"]) for cell in [["a", "b"], ' ["a","b"]', "['a', 'b']"]],
        *[(as_list, cell, []) for cell in [None, " ", "[]"]],
        *[(as_list, cell, [cell]) for cell in ["a", "[1] Smith [2]", 0]],
    ],
)
def test_cells(read, cell, value):
    assert read(cell, "c") == value


@pytest.mark.parametrize(
    ("read", "cell"),
    [
        *[(as_text, cell) for cell in [None, " ", float("nan"), ["a"], "\ud83d", b"\xff"]],
        *[(as_number, cell) for cell in ["1,234", "1,2,3", "nan", "1e999", "1_0", "", [1]]],
        *[(as_flag, cell) for cell in ["maybe", 2, None]],
        *[(as_list, cell) for cell in ["['a' 'b']", '["a", b]']],
    ],
)
def test_bad_cells_name_their_column(read, cell):
    with pytest.raises(BadRow, match="'c'"):
        read(cell, "c")


def test_only_a_file_without_lists_can_spell_a_list_of_texts():
    pq.write_table(pa.table({"text": ["[2, 1]"]}), "a.parquet")
    Path("a.csv").write_text('text\n"[2, 1]"\n')
    cells = texts(f"{save('a.jsonl', '[2, 1]')},a.parquet,a.csv")
    assert [as_items(cell, "text") for cell in cells] == [["[2, 1]"], ["[2, 1]"], [2, 1]]
    assert [as_list(cell, "text") for cell in cells] == [[2, 1]] * 3
