"""Random rows give the same tokens and targets from every container. SEEDS=200 makes a longer run."""

import csv
import json
import os
import random

import datasets
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from wholebatch.data.chat.dataset import tokenise
from wholebatch.data.pairs import read_pairs
from wholebatch.data.tables import read_table

pytestmark = pytest.mark.filterwarnings("ignore::wholebatch.errors.Notice")

TEXTS = ["NA", "null", "007", "1.50", "1e3", "True", "2020-01-01", "  indented", "two\nlines", '"Call me', 'is 3"']
TEXTS += ["a, b; c\td", "naïve 😀", "=1+1", "[1] Smith [2]", "back\\slash", "{x}"]
TEMPLATE = (
    "{% if tools %}<system>{{ tools | tojson }}<end>{% endif %}"
    "{% for turn in messages %}<{{ turn.role }}>"
    "{% if turn.reasoning_content %}({{ turn.reasoning_content }}){% endif %}{{ turn.content }}"
    "{% for call in turn.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.fixture(scope="module")
def tokenizer():
    """Each byte is a token, so that no difference between texts is lost."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<system>", "<user>", "<assistant>", "<tool>", "<end>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE)


def chat(draw):
    def text():
        return draw.choice(TEXTS)

    turns, tools = [{"role": "system", "content": text()}] * draw.randint(0, 1), []
    for _ in range(draw.randint(1, 3)):
        turns.append({"role": "user", "content": text()})
        if draw.random() < 0.5:
            name, arguments = draw.choice(
                [
                    ("tide", {"port": text(), "days": draw.randint(1, 9)}),
                    ("stock", {"sku": [text()]}),
                    ("find", {"near": draw.choice([{"city": text()}, {"latitude": 48.5}])}),
                ]
            )
            tools.append({"name": name, "parameters": {key: {"type": "string"} for key in arguments}})
            call = {"type": "function", "function": {"name": name, "arguments": arguments}}
            turns += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": text()}]
        more = draw.choice([{}, {"weight": 0}, {"weight": 1}, {"reasoning_content": text()}])
        turns.append({"role": "assistant", "content": text(), **more})
    return {"messages": [*turns[:-1], turns[-1] | {"weight": 1}], "tools": tools}


def exchange(draw):
    return {"instruction": draw.choice(TEXTS), "input": draw.choice(["", *TEXTS]), "output": draw.choice(TEXTS)}


def pair(draw):
    query, positive, *negatives = draw.sample(TEXTS, draw.randint(2, 5))
    return {"query": query, "positive": positive, "negatives": negatives}


def containers(rows, folder):
    """The name of each container, after writing the rows into it."""
    cells = [list(rows[0]), *([x if isinstance(x, str) else json.dumps(x) for x in row.values()] for row in rows)]
    lines, table = "".join(json.dumps(row) + "\n" for row in rows), pa.Table.from_pylist(rows)
    for name in ["hub-jsonl", "hub-csv", "hub-parquet"]:
        (folder / name).mkdir()
    for name in ["a.jsonl", "hub-jsonl/train.jsonl"]:
        (folder / name).write_text(lines)
    (folder / "a.json").write_text(json.dumps(rows, indent=1, ensure_ascii=False))
    pd.DataFrame(rows).to_json(folder / "pandas.json")
    for name, delimiter in [("a.csv", ","), ("hub-csv/train.csv", ","), ("semicolons.csv", ";")]:
        with (folder / name).open("w", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows(cells)
    book = openpyxl.Workbook()
    for number, row in enumerate(cells, 1):
        for column, text in enumerate(row, 1):
            book.active.cell(number, column, text).data_type = "s"  # not a formula
    book.save(folder / "a.xlsx")
    for name in ["a.parquet", "hub-parquet/train.parquet"]:
        pq.write_table(table, folder / name)
    datasets.Dataset(table).save_to_disk(folder / "saved")
    return [f"{path}:default" if path.name.startswith("hub") else str(path) for path in sorted(folder.iterdir())]


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "2"))))
@pytest.mark.parametrize("make", [chat, exchange, lambda draw: {"text": draw.choice(TEXTS)}, pair])
def test_every_container_gives_the_same_examples(make, seed, tokenizer, tmp_path):
    draw = random.Random(seed)
    rows = [make(draw) for _ in range(draw.randint(1, 12))]

    def examples(source):
        table = read_table(source)
        return (read_pairs(table) if make is pair else tokenise(table, tokenizer, max_length=9999).dataset).to_list()

    found = {source: examples(source) for source in containers(rows, tmp_path)}
    expected = found[str(tmp_path / "a.jsonl")]
    assert len(found) == 11 and len(expected) == len(rows)
    assert [source for source in found if found[source] != expected] == []
