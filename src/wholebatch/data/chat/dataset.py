"""Joins the reader, the formats and the targets into a tokenised data set."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset, List, Value

from wholebatch.data.chat.batches import lengths
from wholebatch.data.chat.formats import Chat, detect
from wholebatch.data.chat.targets import IGNORED, ChatTokenizer, rendering_versions
from wholebatch.data.tables import Table
from wholebatch.errors import InputError, notice

_FEATURES = {"input_ids": List(Value("int32")), "labels": List(Value("int32"))}
_COUNTED = {"targets": Value("int32"), "cut": Value("bool"), "templated": Value("bool"), "control": Value("bool")}


@dataclass(frozen=True)
class Statistics:
    """Counts over the rows as they are trained on, after truncation."""

    rows: int
    tokens: int
    targets: int
    longest: int
    cut_rows: int
    rows_without_targets: int


@dataclass(frozen=True)
class Tokenised:
    dataset: Dataset
    """Memory-mapped, with `input_ids`, `labels` (unshifted, -100 where there is no target) and the table's `row`."""
    statistics: Statistics
    plain_template: str | None
    """The chat template that was used because the tokenizer has none. Save it with the model."""


def tokenise(
    table: Table, tokenizer: Any, *, max_length: int, train_on_prompt: bool = False, today: str = ""
) -> Tokenised:
    """Every row of the table in order. Rows without a target stay, so that batches do not depend on `max_length`."""
    read = detect(table)
    chats = ChatTokenizer(tokenizer, max_length=max_length, train_on_prompt=train_on_prompt, today=today)
    control_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]

    def render(row: dict[str, Any]) -> dict[str, Any]:
        example = read(row)
        rendered, control = chats.render(example), False
        if isinstance(example, Chat):
            words = "\n".join(turn["content"] for turn in example.messages)
            control = any(token in words for token in control_tokens)
        return {"rendered": rendered, "templated": rendered.templated, "control": control}

    def encode(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        batch = chats.encode([row.pop("rendered") for row in rows])
        return [
            row | {"input_ids": ids, "labels": labels, "targets": len(labels) - labels.count(IGNORED), "cut": cut}
            for row, (ids, labels, cut) in zip(rows, batch, strict=True)
        ]

    dataset = table.convert(render, _FEATURES | _COUNTED, finish=encode, key=rendering_versions())
    sizes, counts = lengths(dataset), {name: dataset.data.column(name).to_numpy() for name in _COUNTED}
    without_targets = np.flatnonzero(counts["targets"] == 0)
    statistics = Statistics(
        rows=len(dataset),
        tokens=int(sizes.sum()),
        targets=int(counts["targets"].sum()),
        longest=int(sizes.max()),
        cut_rows=int(counts["cut"].sum()),
        rows_without_targets=len(without_targets),
    )

    def some(count: int) -> str:
        return f"{count:,} of {statistics.rows:,} rows in {table.source}"

    if not statistics.targets:
        cause = (
            f"--max-length {max_length} cuts them before the answer. Raise it."
            if statistics.cut_rows
            else "none has an assistant turn to train on."
        )
        raise InputError(f"No row of {table.source} has a target: {cause}")
    if statistics.cut_rows:
        notice(f"{some(statistics.cut_rows)} are longer than --max-length {max_length} and are cut on the right.")
    if len(without_targets):
        notice(
            f"{some(statistics.rows_without_targets)} have no target in their first {max_length} tokens and add "
            f"nothing to the loss. The first is {table.where(dataset[int(without_targets[0])]['row'])}."
        )
    if with_control_tokens := int(counts["control"].sum()):
        notice(f"{some(with_control_tokens)} spell out a special token in a turn. It is read as that token.")
    template = chats.plain_template if counts["templated"].any() else None
    return Tokenised(dataset.remove_columns(list(_COUNTED)), statistics, template)
