"""Engine × objective × share pattern: three steps' gradients, on every rank, against one plain pass."""

import random
from functools import partial

import pytest
import torch
import toys
from distributed import engines

import wholebatch as wb


def division(pattern, rows):
    """This rank's run of the rows."""
    rank, world = toys.place()
    if pattern == "equal":
        bounds = [len(rows) * index // world for index in range(world + 1)]
    elif pattern == "empty":  # The first rank has none, and neither has any other but the last.
        bounds = [0] * world + [len(rows)]
    else:
        bounds = [0, *range(len(rows) - world + 1, len(rows) + 1)]
    return rows[bounds[rank] : bounds[rank + 1]]


def share(pattern, rows):
    rows = division(pattern, rows)
    if pattern == "windows":
        return next(wb.windows([toys.collate(rows[i : i + 4]) for i in range(0, len(rows), 4)], 9))
    return toys.collate(rows) if pattern == "equal" else wb.Rows(rows, toys.collate)


def mean(pattern, generator):
    rows = toys.examples(generator, 10)
    return share(pattern, rows), toys.plain_tagging(rows)


def coupled(pattern, generator):
    queries, docs = toys.examples(generator, 4), toys.examples(generator, 8)
    targets = [generator.randrange(len(docs)) for _ in queries]
    batch = {"query": share(pattern, queries), "doc": share(pattern, docs)}
    batch["target"] = torch.tensor(division(pattern, targets), dtype=torch.long)
    return batch, toys.plain_matching(queries, docs, targets)


OBJECTIVES = {"mean": (toys.Tagger, toys.tagging, mean), "coupled": (toys.Towers, toys.matching, coupled)}
PATTERNS = ["equal", "unequal", "empty", "windows"]


def cell(kind, pattern, engine):
    build, objective, case = OBJECTIVES[kind]
    generator = random.Random(0)
    cases = [case(pattern, generator) for _ in range(3)]
    engines.assert_exact(engines.under(engine, build()), objective(), cases, micro_rows=4)


@pytest.mark.parametrize("engine", engines.PROCESSES)
def test_gradients_equal_one_plain_pass(engine):
    engines.run_each(engine, [partial(cell, kind, pattern) for kind in OBJECTIVES for pattern in PATTERNS])
