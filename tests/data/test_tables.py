"""Sources, roles, cells and conversion. How text files are read is in test_tables_files.py."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import os
import pickle
import re
import zipfile
from pathlib import Path

import datasets
import openpyxl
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
    with pytest.raises(InputError, match=r"no validation, dev or test split, only (my_)?train"):
        read_table("d", split="eval")
    for name in ["test", "dev", "validation"]:
        save(layout.format(name), name)
        assert texts("d", split="eval") == [name]
    assert texts("d") == ["train"]
    assert texts("d::my_test" if "my_" in layout else "d::test") == ["test"]


SHARD = "-00000-of-00001.jsonl"


@pytest.mark.parametrize(
    ("files", "split", "read"),
    [
        ("train.jsonl testset.jsonl notes.txt extra.zip", "train", 1),
        ("train_de.jsonl train_en.jsonl testing.jsonl", "train", 2),
        ("train/mc_0.jsonl train_test.txt", "train", 1),
        ("val/a_val.jsonl auxiliary_train/mc_test.jsonl", "eval", 1),
        ("eval/dev.jsonl eval/test.jsonl", "eval", 1),
        ("devices.jsonl testimonials.jsonl train.xlsx.bak", "train", 2),
        ("testset1.jsonl testset2.jsonl", "eval", 2),
        ("a.jsonl a.xlsx config.json", "train", 1),
        (f"data/train{SHARD} raw/train.jsonl", "train", 1),
        (f"data/train_sft{SHARD} data/test_sft{SHARD}", "train", 1),
        (f"data/validation{SHARD} data/validation_unique{SHARD}", "eval", 1),
        (f"validation{SHARD} validation_unique{SHARD}", "eval", 1),
        (f"data/part{SHARD} notes.txt", "train", 1),
    ],
)
def test_each_file_of_a_folder_is_read_or_listed(files, split, read, recwarn):
    names = files.split()
    for name in names:
        save(f"d/{name}", name)
    save("d/README.md"), save("d/photo.jpg")
    assert texts("d", split=split) == names[:read]
    listed = [name for notice in recwarn for name in re.findall("'(.*?)'", str(notice.message))]
    assert sorted(listed) == sorted(names[read:])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("training_data/train.jsonl training_data/test.jsonl", "unclear which split 'training_data/te"),
        ("train.jsonl train_val.jsonl", "unclear which split 'train_val"),
        ("train.jsonl test/train.jsonl", "unclear which split 'test/train"),
        ("data.jsonl testset.jsonl", "unclear which split 'testset"),
        ("myTrainData.jsonl holdout.jsonl", "unclear which split 'holdout"),
        ("train.jsonl trainset2.jsonl", "unclear which split 'trainset2"),
        (f"data/train_sft{SHARD} data/train_gen{SHARD}", "only train_gen, train_sft. Choose one, as in d::train_gen"),
        (f"data/corpus{SHARD} data/queries{SHARD}", "no train split, only corpus, queries"),
    ],
)
def test_a_file_whose_place_is_unclear_is_refused(files, message):
    for name in files.split():
        save(f"d/{name}", name)
    with pytest.raises(InputError, match=message):
        read_table("d")


def test_packed_shards_are_read():
    os.mkdir("d")
    packers = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": pa.Codec("zstd").compress}
    for number, (suffix, pack) in enumerate(packers.items()):
        Path(f"d/train-{number}.jsonl.{suffix}").write_bytes(bytes(pack(b'{"text": "a"}\n')) * 2)
    assert texts("d") == ["a"] * 8


def workbook(name, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "old" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(name)
    return book


def test_each_sheet_of_a_workbook_is_read_or_listed():
    workbook("a.xlsx", notes=[["By me"]], may=[["text"], ["a"]], june=[["text"], ["b"]], old=[["text"], ["c"]])
    with pytest.warns(Notice, match="Not read from a.xlsx for training: 'notes', 'old'"):
        assert texts("a.xlsx") == ["a", "b"]
    assert texts("a.xlsx::old") == ["c"]
    with pytest.raises(InputError, match="no sheet 'july'"):
        read_table("a.xlsx::july")
    workbook("b.xlsx", Test=[["text"], ["a"]], Train=[["text"], ["b"]])
    assert [texts("b.xlsx"), texts("b.xlsx", split="eval")] == [["b"], ["a"]]
    Path("cut.xlsx").write_bytes(Path("b.xlsx").read_bytes()[:500])
    with pytest.raises(InputError, match=r"Cannot read the workbook cut\.xlsx"):
        read_table("cut.xlsx")


def test_a_sheets_cells_are_text():
    cells = {7: "7", 0.1 + 0.2: "0.3", "007": "007", " a\nb": " a\nb", datetime.date(2020, 1, 2): "2020-01-02"}
    rows = [[None, "Question"], [], [None, "question", "answer"], *([None, "q", cell] for cell in cells)]
    book = workbook("a.xlsx", pairs=rows)
    book["pairs"].merge_cells("B4:B8")
    book.save("a.xlsx")
    table = read_table("a.xlsx")
    assert list(table) == [{"question": "q", "answer": text} for text in cells.values()]
    assert table.where(1) == "a.xlsx::pairs, row 5"


def test_what_arrow_adds_to_nested_values_is_taken_out():
    calls = [[{"arguments": {"port": "Brest"}}], [{"arguments": {"sku": [{"a": 1}, {"b": 2}, None]}}]]
    columns = {
        "calls": calls,
        "map": pa.array([[{"a": 1}], [{"b": 2}]], pa.list_(pa.map_(pa.string(), pa.int64()))),
        "json": pa.array(['{"a": null}', "1.50"], pa.json_()),
    }
    pq.write_table(pa.table(columns), "a.parquet")
    first, second = read_table("a.parquet")
    assert first == {"calls": calls[0], "map": [{"a": 1}], "json": {"a": None}}
    assert (second["calls"], second["map"], as_text(second["json"], "json")) == (calls[1], [{"b": 2}], "1.50")


@pytest.mark.parametrize("source", ["d", "d:default"])
def test_a_replaced_file_is_read_although_its_time_is_the_same(source):
    os.mkdir("d")
    for text in "ab":
        pq.write_table(pa.table({"text": [text]}), "d/train.parquet")
        os.utime("d/train.parquet", (1, 1))
        assert texts(source) == [text]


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
    with pytest.raises(InputError, match=r"pick one among.*'a', 'b'"):
        read_table("d")
    (tmp_path / "d/README.md").write_text(card + "  default: true\n---\n")
    assert texts("d") == ["b train"] and read_table("d").fingerprint == read_table("d/b-train.jsonl").fingerprint
    with pytest.raises(InputError, match=r"d:c is not a file.*not found"):
        read_table("d:c")


@pytest.fixture
def hub(monkeypatch):
    """The folder `hub` stands in for the hub. This lists the data sets that were asked for."""
    asked, real = [], datasets.load_dataset_builder

    def builder(path, *args, **options):
        asked.append(path)
        if not os.path.isdir("hub"):
            raise ConnectionError("The hub cannot be reached.")
        return real(os.path.abspath(f"hub/{path}"), *args, **options)

    monkeypatch.setattr(datasets, "load_dataset_builder", builder)
    monkeypatch.setattr(datasets.load, "load_dataset_builder", builder)
    return asked


def test_only_one_split_of_a_hub_data_set_is_prepared_and_it_then_needs_no_hub(hub, monkeypatch):
    os.makedirs("hub/owner/name/data")
    pq.write_table(pa.table({"text": ["a"]}), "hub/owner/name/data/train-00000-of-00001.parquet")
    Path("hub/owner/name/data/test-00000-of-00001.parquet").write_text("Reading this would fail.")
    assert texts("owner/name") == texts("owner/name::train") == ["a"]
    os.rename("hub", "gone")
    assert texts("owner/name") == ["a"]
    with pytest.raises(InputError, match="cannot be reached"):
        read_table("owner/name::test")


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_the_hubs_text_files_keep_their_text_and_the_fingerprint_of_their_arrow_values(hub, kind):
    rows = ["2020-01-01", "2020-01-02T10:00:00"] if kind == "jsonl" else ["007", "1.50"]
    name = save(f"hub/owner/name/train.{kind}", *rows)
    if kind == "csv":
        Path(name).write_text("\n".join(["text", *rows]))
    datasets.load_dataset("owner/name", split="train").save_to_disk("saved")
    assert texts("owner/name") == rows != texts("saved")
    assert read_table("owner/name").fingerprint == read_table("saved").fingerprint


def test_only_a_hub_name_reaches_the_hub(hub):
    save("hub/owner/name-v1.5/train.jsonl", "b")
    save("d/train.jsonl", "a")
    for source in [
        "x.csv",
        "x/y.JSONL.gz",
        "./x",
        "/x/y",
        "d/x",
        "a/b/c",
        "x*.csv",
        "d/train.jsonl,x",
        "",
        "x.xlsx",
        "json",
        "csv::train",
    ]:
        with pytest.raises(InputError, match=r"does not exist|No file matches|is empty"):
            read_table(source)
    with pytest.raises(InputError, match=r"Did you mean d/train\.jsonl"):
        read_table("d/trian.jsonl")
    assert texts("d/train.jsonl,owner/name-v1.5") == ["a", "b"]
    assert set(hub) == {"owner/name-v1.5"}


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
        assert table[1] == {"text": "NA", "image": {"bytes": png.getvalue()}}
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


def test_a_hub_data_sets_fingerprint_follows_its_values_and_not_its_cache(hub, monkeypatch):
    os.makedirs("hub/owner/name")
    pq.write_table(pa.table({"text": ["a"]}), "hub/owner/name/train.parquet")

    def fingerprint(table):
        stored = datasets.Dataset(datasets.table.InMemoryTable(table))
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: stored)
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


def test_a_partition_is_a_column_unless_it_could_be_the_split():
    rows = pa.table({"text": ["bad", "good"], "label": [0, 1], "is_train": [False, True]})
    pq.write_to_dataset(rows, "d", partition_cols=["label"])
    assert [(row["text"], row["label"]) for row in read_table("d")] == [("bad", "0"), ("good", "1")]
    table = read_table("d")
    table.assign(lambda header: header.roles({"label": ["label"]}))
    assert list(table.convert(lambda row: {"text": row["label"]}, TEXT)["text"]) == ["0", "1"]
    pq.write_to_dataset(rows, "e", partition_cols=["is_train"])
    with pytest.raises(InputError, match="unclear which split"):
        read_table("e")


def test_splits_that_were_saved_one_by_one():
    for name in ("train", "test"):
        datasets.Dataset.from_list([{"text": name}]).save_to_disk(f"d/{name}")
    assert (texts("d"), texts("d", split="eval")) == (["train"], ["test"])


def test_no_message_advises_training_on_the_test_split():
    save("d/pairs.jsonl", "a"), save("d/pairs_test.jsonl", "b")
    with pytest.raises(InputError, match=r"If that is 'pairs\.jsonl', name it"):
        read_table("d")


def test_files_that_two_tables_share_are_counted():
    save("train.jsonl", "a", "b"), save("test.jsonl", "c", "d"), save("dev.jsonl", "e")
    assert read_table("test.jsonl,dev.jsonl").shared_with(read_table("t*.jsonl")) == 2


def test_a_second_header_may_have_another_order():
    Path("a.csv").write_text("query,positive\na,b\nPositive,Query\nd,c\n")
    assert list(read_table("a.csv")) == [{"query": "a", "positive": "b"}, {"query": "c", "positive": "d"}]


def test_an_opendocument_workbook():
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = "".join(f"<table:table-row>{cell.format(text)}</table:table-row>" for text in ("text", "007"))
    with zipfile.ZipFile("a.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<table:table table:name="Rows">{rows}</table:table>')
    assert texts("a.ods") == ["007"]
