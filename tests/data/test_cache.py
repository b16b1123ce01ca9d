"""The cache serves what a fresh reading would give, whatever happened to the process that filled it."""

import datetime
import errno
import multiprocessing
import os
import signal
import subprocess
import sys
import tracemalloc
import warnings

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from datasets import Value
from datasets.arrow_writer import ArrowWriter

from wholebatch.data.chat.dataset import tokenise
from wholebatch.data.tables import cache, parts, read_table
from wholebatch.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::wholebatch.errors.Notice")

TEXT = {"text": Value("string")}
TEMPLATE = "{% for m in messages %}w1 {{ m.content }} </s> {% endfor %}"
FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def private_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def numbers(tmp_path, monkeypatch):
    """A file of four shards."""
    monkeypatch.setattr("wholebatch.data.tables.table._SHARD_ROWS", 5)
    return tiny.write(tmp_path / "a.jsonl", [{"text": str(number)} for number in range(20)])


def copy(row):
    return {"text": row["text"]}


def texts(source):
    return list(read_table(source).convert(copy, TEXT)["text"])


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_a_file_that_is_replaced_under_its_old_size_and_time_gives_the_new_rows(tmp_path, name):
    for text in ("old", "new"):
        (tmp_path / name).write_text(f"text\n{text}") if "csv" in name else pq.write_table(
            pa.table({"text": [text]}), name
        )
        os.utime(name, (0, 0))
        assert texts(name) == [text]


def test_a_file_that_changes_while_it_is_read_is_refused(numbers, monkeypatch):
    opened = parts.TextFile
    monkeypatch.setattr(parts, "TextFile", lambda path: path.write_text('{"text": "other"}') and opened(path))
    with pytest.raises(InputError, match="changed while it was read"):
        read_table(numbers)


def test_whatever_decides_the_tokens_has_an_entry_of_its_own(tmp_path, monkeypatch):
    source = tiny.write(tmp_path / "a.jsonl", [{"prompt": "w2 new", "completion": "w3 w4", "other": "w5"}])
    extended = tiny.tokenizer(chat_template=TEMPLATE)
    extended.add_tokens("new")
    changes = [
        {},
        {"tokenizer": tiny.tokenizer(chat_template=TEMPLATE.replace("w1", "w9"))},
        {"tokenizer": extended},
        {"max_length": 6},
        {"train_on_prompt": True},
    ]
    usual = {"tokenizer": tiny.tokenizer(chat_template=TEMPLATE), "max_length": 99}
    found = [str(tokenise(read_table(source), **usual | change).dataset.to_list()) for change in changes]
    other = read_table(source, columns="prompt=prompt,completion=other")
    assert len({*found, str(tokenise(other, **usual).dataset.to_list())}) == len(changes) + 1


def test_a_template_that_writes_the_date_is_rendered_again_on_another_day(tmp_path, monkeypatch):
    table = read_table(tiny.write(tmp_path / "a.jsonl", [{"prompt": "w2", "completion": "w3"}]))
    tokenizer = tiny.tokenizer(chat_template="w{{ strftime_now('%d') }} " + TEMPLATE)
    for day in (11, 12):
        today = datetime.datetime(2020, 1, day)
        clock = type("Clock", (), {"now": lambda today=today: today, "today": lambda today=today: today.date()})
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
        monkeypatch.setattr("wholebatch.data.chat.targets.date", clock)
        assert tokenizer.decode(tokenise(table, tokenizer, max_length=99).dataset[0]["input_ids"][0]) == f"w{day}"


def test_other_code_does_not_get_the_old_rows(numbers, monkeypatch):
    texts(numbers)
    monkeypatch.setattr(cache, "_code_version", lambda: ["next"])
    monkeypatch.setattr(parts, "parse_json", lambda text: {"text": "mended"})
    assert set(texts(numbers)) == {"mended"}


def test_a_copy_of_a_file_gets_the_notices_under_its_own_name(tmp_path):
    told = []
    for name in ("a.csv", "b.csv"):
        (tmp_path / name).write_bytes("Title\ntext,id\nA café’s menu,1\nx,2,3\n".encode("cp1252"))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            read_table(name, skip_bad_rows=True).convert(copy, TEXT)
        told.append([str(notice.message) for notice in caught])
    assert len(told[0]) == 3 and told[1] == [text.replace("a.csv", "b.csv") for text in told[0]]


def test_another_launch_finds_the_entries(tmp_path):
    tiny.write(tmp_path / "a.jsonl", [{"prompt": "w2", "completion": "w3"}])
    tiny.tokenizer(chat_template=TEMPLATE).save_pretrained("words")
    script = """
from transformers import PreTrainedTokenizerFast
from wholebatch.data.chat.dataset import tokenise
from wholebatch.data.tables import read_table
tokenise(read_table("a.jsonl"), PreTrainedTokenizerFast.from_pretrained("words"), max_length=9)
"""
    for seed in "12":
        variables = {"PYTHONHASHSEED": seed, "HF_DATASETS_CACHE": str(tmp_path / "cache")}
        subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True)
        assert len(list(tmp_path.glob("cache/wholebatch/*/"))) == 2


def test_launches_at_the_same_time_share_the_work(numbers, monkeypatch):
    """Each write waits for one in the other process, so both must be building a shard."""
    read_table(numbers)
    barrier, write = FORK.Barrier(2, timeout=60), ArrowWriter.write_table
    monkeypatch.setattr(ArrowWriter, "write_table", lambda *x, **y: (barrier.wait(), write(*x, **y)))
    processes = [FORK.Process(target=texts, args=[numbers]) for _ in range(2)]
    for process in processes:
        process.start()
    assert [process.join() or process.exitcode for process in processes] == [0, 0]
    assert texts(numbers) == list(map(str, range(20)))


@pytest.mark.parametrize("writes", [0, 2], ids=["reading", "converting"])
def test_a_kill_in_the_middle_of_a_write_leaves_nothing_that_counts(numbers, tmp_path, writes):
    def killed():
        countdown, write = iter(range(writes, -1, -1)), ArrowWriter.write_table
        ArrowWriter.write_table = lambda *x, **y: (
            write(*x, **y),
            next(countdown) or signal.raise_signal(signal.SIGKILL),
        )
        texts(numbers)

    (process := FORK.Process(target=killed)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert texts(numbers) == list(map(str, range(20)))
    assert {path.name for path in tmp_path.glob("cache/wholebatch/*/*")} == {"index.json", "rows.arrow"}


@pytest.mark.parametrize("kept", [None, 0, 400])
def test_an_entry_whose_file_is_gone_or_cut_is_built_again(numbers, tmp_path, kept):
    texts(numbers)
    for path in tmp_path.glob("cache/wholebatch/*/rows.arrow"):
        path.unlink() if kept is None else os.truncate(path, kept)
    assert texts(numbers) == list(map(str, range(20)))


@pytest.mark.parametrize("stage", ["reading", "converting"])
def test_a_full_disk_is_named(numbers, tmp_path, monkeypatch, stage):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if stage == "converting":
        read_table(numbers)
    monkeypatch.setattr(ArrowWriter, "write_table", full)
    with pytest.raises(InputError, match=r"Cannot write .*cache.*: No space left on device\. Set HF_DATASETS_CACHE"):
        texts(numbers)


def test_a_cache_that_cannot_be_made_is_named(numbers, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(InputError, match=r"Cannot write .*cache.*: Not a directory"):
        read_table(numbers)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_large_file_is_never_held_whole(tmp_path, name):
    row = "x" * 20_000
    (tmp_path / name).write_text(f'{{"text": "{row}"}}\n' * 3000 if "json" in name else "text\n" + f"{row}\n" * 3000)
    tracemalloc.start()
    try:
        assert len(read_table(name).convert(copy, TEXT)) == 3000
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()
