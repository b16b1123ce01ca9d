"""Rows of a query, its positives and its hard negatives."""

import csv
import json
import random

import pytest
import tiny

from wholebatch.data.pairs import costs, read_pairs, rotate
from wholebatch.data.tables import read_table


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"anchor": "q", "positive": "a b", "negative_1": "n", "negative_2": "m"}, None),
        ({"query": "q", "pos": ["a b"], "neg": ["n", "m", "a b"]}, None),
        (
            {
                "query": "q",
                "positive_passages": [{"docid": "1", "title": "a", "text": "b"}],
                "negative_passages": [{"title": "", "text": "n"}, {"text": "m"}],
            },
            None,
        ),
        ({"title": "q", "body": "a b", "Negatives": ["n", "m"]}, "query=title,positive=body"),
    ],
)
@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_every_layout_of_data_gives_the_same_row(tmp_path, row, columns, suffix):
    tiny.write(path := tmp_path / f"rows.{suffix}", [row])
    if suffix == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([row, [x if isinstance(x, str) else json.dumps(x) for x in row.values()]])
    found = read_pairs(read_table(str(path), columns=columns))
    assert list(found) == [{"query": "q", "positives": ["a b"], "negatives": ["n", "m"], "row": 0}]


def test_an_answer_that_looks_like_a_list_stays_text(tmp_path):
    table = read_table(tiny.write(tmp_path / "rows.jsonl", [{"question": "q", "answer": "[1, 2]"}]))
    assert read_pairs(table)[0]["positives"] == ["[1, 2]"]


def test_epochs_take_turns_through_the_texts():
    assert ["".join(rotate(list("abc"), 2, epoch)) for epoch in range(3)] == ["ab", "ca", "bc"]


@pytest.mark.filterwarnings("ignore::wholebatch.errors.Notice")
@pytest.mark.parametrize("negatives", [None, 0, 2])
def test_a_rows_cost_is_the_bytes_that_the_model_reads(tmp_path, monkeypatch, negatives):
    monkeypatch.setattr("wholebatch.data.tables.table._BATCH_ROWS", 4)
    texts = [tiny.text(random.Random(seed)) for seed in range(70)] + ["é"]
    rows = [{"query": texts[-i], "pos": texts[i : i + 2], "neg": texts[50 + i : 50 + i + i % 4]} for i in range(11)]
    dataset = read_pairs(read_table(tiny.write(tmp_path / "rows.jsonl", rows)))
    read = [[row["query"], row["pos"][0], *row["neg"][:negatives]] for row in rows]
    assert costs(dataset, 5, negatives).tolist() == [sum(min(len(x.encode()), 20) for x in some) for some in read]
