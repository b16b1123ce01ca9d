"""`wholebatch sft`: next-token cross-entropy on the target tokens of conversations and texts."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from wholebatch.batching.shares import Rows
from wholebatch.data.chat import batches
from wholebatch.data.chat.dataset import Tokenised, tokenise
from wholebatch.data.chat.formats import detect
from wholebatch.data.questions import read_questions, tokenise_questions
from wholebatch.data.tables import Table
from wholebatch.data.tables.digests import rows_hash
from wholebatch.distributed.communicator import Communicator
from wholebatch.losses.causal_lm import causal_lm
from wholebatch.models.language_model import LanguageModel
from wholebatch.objectives import Objective
from wholebatch.recipes.sft import preview
from wholebatch.recipes.sft.evaluation import accuracy, chunks
from wholebatch.recipes.sft.samples import Samples
from wholebatch.recipes.sft.settings import SftSettings
from wholebatch.training import processes
from wholebatch.training.card import Usage
from wholebatch.training.recipe import Evaluator, Example, LocalBatch, Recipe

_WHOLE = """from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(folder)
tokenizer = AutoTokenizer.from_pretrained(folder)"""
_ADAPTER = """from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

model = AutoPeftModelForCausalLM.from_pretrained(folder)  # This adapter, on the base that adapter_config.json names.
tokenizer = AutoTokenizer.from_pretrained(folder)"""


class SftRecipe(Recipe):
    settings: SftSettings

    def __init__(self, settings: SftSettings, comm: Communicator) -> None:
        super().__init__(settings, comm)
        tables = [table for table in (self.table, self.eval_table) if table]
        for table in tables:
            detect(table, settings.columns)  # A wrong file need not wait for the tokenizer to download.
        choices = self.tables["choice_data"] = read_questions(settings.choice_data) if settings.choice_data else None
        self.require_same_data()
        model = self._model = LanguageModel(settings)
        self._sets = [(table, self._tokenise(table)) for table in tables]
        self.dataset = batches.arrays(self._sets[0][1].dataset)
        self._questions = None
        if choices:
            limit = min(model.max_length, model.positions or model.max_length)
            self._questions = tokenise_questions(choices, model.tokenizer, limit, settings.skip_bad_rows)
        self._samples = Samples(settings, model, *self._sets[-1])

    def preview(self) -> bool:
        if self.settings.dry_run and self.comm.rank == 0:
            count = self.comm.size * processes.to_start(self.settings.nproc)
            preview.show(self.settings, self._model, self._sets, count)
        return self.settings.dry_run

    def load(self, device: torch.device) -> nn.Module:
        self._device = device
        return self._model.load(device, self._samples.stops)

    def objective(self) -> Objective:
        return causal_lm(fast=self.settings.fast)

    def share(self, examples: list[Example], epoch: int) -> LocalBatch:
        return LocalBatch(Rows(examples, batches.collate), sum(len(example["input_ids"]) for example in examples))

    def evaluate(self, evaluator: Evaluator) -> dict[str, float]:
        """`loss` is the cross-entropy over all targets of the evaluation data, without any balance term."""
        metrics = {}
        for _, data in self._sets[1:]:
            shares = (Rows(mine, batches.collate) for mine in chunks(data.dataset, evaluator))
            results = [result for result in map(evaluator.step.evaluate, shares) if result.counts.get("loss")]
            loss = sum(result.terms["loss"] * result.counts["loss"] for result in results) / data.statistics.targets
            metrics = {"loss": loss, "perplexity": torch.tensor(loss, dtype=torch.float64).exp().item()}
        return metrics | ({"accuracy": accuracy(self._questions, evaluator)} if self._questions else {})

    def inputs(self) -> dict[str, Any]:
        sets = zip(("--data", "--eval-data"), self._sets, strict=False)
        return {
            f"the tokens that the tokenizer and template make of {name}": rows_hash(x.dataset) for name, (_, x) in sets
        }

    def save(self, export: str, folder: Path) -> None:
        (self._model.save_merged if export == "merged" else self._model.save)(folder)

    def usage(self, export: str) -> Usage:
        if self.settings.lora_rank and export != "merged":
            return Usage("peft", "text-generation", _ADAPTER)
        return Usage("transformers", "text-generation", _WHOLE)

    def exports(self, written: Collection[str]) -> list[str]:
        # One that an earlier part of the run wrote must not fall behind the adapter.
        return (
            ["model", "merged"]
            if self.settings.merge or (self.settings.lora_rank and "merged" in written)
            else ["model"]
        )

    def baseline(self, evaluator: Evaluator) -> None:
        self._before = self._samples.generate(evaluator, self._device)

    def sections(self, evaluator: Evaluator) -> Iterator[tuple[str, dict[str, Any]]]:
        if after := self._samples.generate(evaluator, self._device):
            yield "samples.html", self._samples.section(self._before, after)

    def _tokenise(self, table: Table) -> Tokenised:
        data = tokenise(
            table,
            self._model.tokenizer,
            max_length=self._model.max_length,
            columns=self.settings.columns,
            train_on_prompt=self.settings.train_on_prompt,
            skip_bad_rows=self.settings.skip_bad_rows,
            today=self.settings.date,
        )
        self._model.admit(data, table.source)
        return data


build = SftRecipe
