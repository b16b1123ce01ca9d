"""Multiple-choice questions in MMLU's format."""

import re
from itertools import takewhile
from string import ascii_uppercase as LETTERS
from typing import Any

import numpy as np
import torch
from datasets import Dataset, List, Value
from torch import Tensor

from wholebatch.data.chat.batches import padded
from wholebatch.data.chat.targets import rendering_versions
from wholebatch.data.tables import BadRow, Cells, Header, Table, as_list, as_text, is_blank, read_table
from wholebatch.data.tables.roles import listing, plain
from wholebatch.data.tables.values import show
from wholebatch.errors import InputError, notice

_USUAL = {
    "question": ["question", "input", "prompt"],
    "choices": ["choices", "options"],
    "answer": ["answer", "target", "label", "output"],
    **{letter: [letter] for letter in LETTERS},
}
_FEATURES = {
    "input_ids": List(Value("int32")),
    "letters": List(Value("int32")),
    "answer": Value("int64"),
    "cut": Value("bool"),
}


def read_questions(source: str, skip_bad_rows: bool = False) -> Table:
    """A table with a question, its choices and its answer. CSV files may lack a header, as the original's do."""
    names = "question", "choices", "answer"
    table = read_table(source, split="eval", skip_bad_rows=skip_bad_rows, wanted=_USUAL["question"], headerless=names)
    table.assign(_roles)
    return table


def _roles(header: Header) -> dict[str, str]:
    roles = header.roles(_USUAL)
    has_choices = "choices" in roles or {"A", "B"} <= roles.keys() or plain(roles.get("answer", "")) == "output"
    if not ({"question", "answer"} <= roles.keys() and has_choices):
        raise InputError(
            f"--choice-data {header.file} needs the columns question, choices (or A, B, ...) and answer, or CSV rows "
            f"of a question, its choices and the answer's letter. Its columns are {listing(header.columns)}."
        )
    return roles


def tokenise_questions(table: Table, tokenizer: Any, max_length: int) -> Dataset:
    """Each question's `input_ids` up to "Answer:", the token of each of its `letters`, and which is the `answer`."""

    def convert(cells: Cells) -> dict[str, Any]:
        question, choices = _question(cells)
        lines = [f"{letter}. {choice}" for letter, choice in zip(LETTERS, choices, strict=False)]
        prompt = "\n".join([question, *lines, "Answer:"])
        answer = _answer(cells["answer"], choices)
        # A letter's token is the first in which the answered prompts differ: some tokenizers split off the space.
        answered = tokenizer([f"{prompt} {letter}" for letter in LETTERS[: len(choices)]], verbose=False)
        columns = zip(*answered["input_ids"], strict=False)
        ids = [tokens[0] for tokens in takewhile(lambda tokens: len(set(tokens)) == 1, columns)]
        letters = [token for whole in answered["input_ids"] for token in whole[len(ids) : len(ids) + 1]]
        if len(set(letters)) < len(choices):
            raise InputError("--choice-data needs a tokenizer that tells the letters of the choices apart.")
        return {"input_ids": ids[-max_length:], "letters": letters, "answer": answer, "cut": len(ids) > max_length}

    dataset = table.convert(convert, _FEATURES, key=rendering_versions())
    if cut := dataset.data.column("cut").to_numpy().sum():
        notice(
            f"{cut:,} of {len(dataset):,} questions in {table.source} are longer than {max_length} tokens. They are "
            "cut on the left, so that the choices stay."
        )
    return dataset


def collate_questions(examples: list[dict[str, Any]]) -> dict[str, Tensor]:
    width = max(len(example["letters"]) for example in examples)
    # A repeated letter cannot win, since `argmax` takes the first of equals.
    letters = [np.resize(example["letters"], width) for example in examples]
    answers = [example["answer"] for example in examples]
    inputs = padded([example["input_ids"] for example in examples])
    return inputs | {"letters": torch.from_numpy(np.array(letters, np.int64)), "answer": torch.tensor(answers)}


def _question(cells: Cells) -> tuple[str, list[str]]:
    question = as_text(cells["question"], "question").strip()
    if not (items := as_list(cells["choices"], "choices")):
        items = [cells[letter] for letter in takewhile(cells.__contains__, LETTERS)]
        while items and is_blank(items[-1]):
            items.pop()
    if not items and (finished := re.fullmatch(r"(.*)\nA\. (.*)\nAnswer:", question, re.DOTALL)):  # as QLoRA has them
        question, items = finished[1], [finished[2]]
        for letter in takewhile(lambda letter: f"\n{letter}. " in items[-1], LETTERS[1:]):
            items[-1:] = items[-1].split(f"\n{letter}. ", 1)
    if not 2 <= len(items) <= len(LETTERS):
        raise BadRow(f"a question needs 2 to {len(LETTERS)} choices, and this one has {len(items)}")
    return question, [as_text(item, "choices", blank_ok=True).strip() for item in items]


def _answer(cell: Any, choices: list[str]) -> int:
    text, letters = as_text(cell, "answer").strip(), list(LETTERS[: len(choices)])
    if text.upper() in letters:
        return letters.index(text.upper())
    if (number := re.fullmatch(r"(\d\d?)(\.0+)?", text)) and int(number[1]) < len(choices):
        return int(number[1])
    raise BadRow(f"the answer {show(text)} is not a letter from A to {letters[-1]}, nor from 0 to {len(choices) - 1}")
