"""Joins the reader, the formats and the targets into a tokenised data set."""

from dataclasses import dataclass
from typing import Any

from datasets import Dataset, List, Value

from wholebatch._errors import InputError, notice
from wholebatch.recipes.sft.formats import Chat, detect
from wholebatch.recipes.sft.targets import IGNORED, Encoder
from wholebatch.recipes.tables import Table

_FEATURES = {"input_ids": List(Value("int32")), "labels": List(Value("int32"))}


@dataclass
class Statistics:
    """Counts over the rows as they are trained on, after truncation."""

    rows: int = 0
    tokens: int = 0
    targets: int = 0
    longest: int = 0
    cut_rows: int = 0
    rows_without_targets: int = 0


@dataclass(frozen=True)
class Tokenised:
    dataset: Dataset
    """Memory-mapped, with `input_ids`, `labels` (unshifted, -100 where there is no target) and the table's `row`."""
    statistics: Statistics
    plain_template: str | None
    """The chat template that was used because the tokenizer has none. Save it with the model."""


def tokenise(
    table: Table,
    tokenizer: Any,
    *,
    max_length: int,
    columns: str | None = None,
    train_on_prompt: bool = False,
    skip_bad_rows: bool = False,
) -> Tokenised:
    """Every row of the table in order. Rows without a target stay, so that batches do not depend on `max_length`."""
    read = detect(table, columns)
    encoder = Encoder(tokenizer, max_length=max_length, train_on_prompt=train_on_prompt)
    control_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    statistics = Statistics()
    first_without_targets: int | None = None
    with_control_tokens = 0

    def render(row: dict[str, Any]) -> dict[str, Any]:
        nonlocal with_control_tokens
        example = read(row)
        rendered = encoder.render(example)
        if isinstance(example, Chat):
            words = "\n".join(turn["content"] for turn in example.messages)
            with_control_tokens += any(token in words for token in control_tokens)
        return {"rendered": rendered}

    def encode(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        nonlocal first_without_targets
        batch = encoder.encode([row["rendered"] for row in rows])
        for ids, labels, cut in batch:
            targets = len(labels) - labels.count(IGNORED)
            if not targets and first_without_targets is None:
                first_without_targets = statistics.rows
            statistics.rows += 1
            statistics.tokens += len(ids)
            statistics.targets += targets
            statistics.longest = max(statistics.longest, len(ids))
            statistics.cut_rows += cut
            statistics.rows_without_targets += not targets
        return [{"input_ids": ids, "labels": labels} for ids, labels, _ in batch]

    dataset = table.convert(render, _FEATURES, skip_bad_rows=skip_bad_rows, finish=encode)

    def share(count: int) -> str:
        return f"{count:,} of {statistics.rows:,} rows in {table.source}"

    if not statistics.targets:
        cause = (
            f"--max-length {max_length} cuts them before the answer. Raise it."
            if statistics.cut_rows
            else "none has an assistant turn to train on."
        )
        raise InputError(f"No row of {table.source} has a target: {cause}")
    if statistics.cut_rows:
        notice(f"{share(statistics.cut_rows)} are longer than --max-length {max_length} and are cut on the right.")
    if first_without_targets is not None:
        notice(
            f"{share(statistics.rows_without_targets)} have no target in their first {max_length} tokens and add "
            f"nothing to the loss. The first is {table.where(dataset[first_without_targets]['row'])}."
        )
    if with_control_tokens:
        notice(f"{share(with_control_tokens)} spell out a special token in a turn. It is read as that token.")
    return Tokenised(dataset, statistics, encoder.plain_template)
