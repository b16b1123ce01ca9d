"""The examples in the public docstrings run, and print what they say."""

import doctest

import pytest
import torch
import torch.nn.functional as F

import wholebatch as wb

PUBLIC = [wb.Step, wb.Objective, wb.Mean, wb.Summed, wb.Coupled, wb.InputSpec, wb.Rows, wb.Batches, wb.windows]
PUBLIC += [wb.losses.info_nce, wb.losses.clip, wb.losses.siglip, wb.losses.preference]


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)
def test_the_examples(public):
    torch.manual_seed(0)
    runner = doctest.DocTestRunner()
    for docstring in doctest.DocTestFinder().find(public, globs={"torch": torch, "F": F, "wb": wb}):
        runner.run(docstring)
    assert runner.tries and not runner.failures
