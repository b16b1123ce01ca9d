"""`wholebatch embed` for texts: InfoNCE on a sentence-transformers model."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch._errors import InputError
from wholebatch.losses.identity import text_id
from wholebatch.losses.info_nce import info_nce, info_nce_part
from wholebatch.objectives import Objective
from wholebatch.parallel.peers import Peers
from wholebatch.recipes.card import Usage
from wholebatch.recipes.embed.data import read_pairs, turn
from wholebatch.recipes.embed.pairs import PairsRecipe
from wholebatch.recipes.embed.ranking import ranking_metrics
from wholebatch.recipes.embed.settings import EmbedSettings
from wholebatch.recipes.recipe import Evaluator, Example, Recipe, Share
from wholebatch.recipes.survey import survey
from wholebatch.recipes.vision.towers import KINDS, model_kind

_CHARACTERS_PER_TOKEN = 4
_EVAL_CHUNK = 16_384  # Texts that are tokenised at a time.
_LOADING = """from sentence_transformers import SentenceTransformer

model = SentenceTransformer(folder)
scores = model.similarity(model.encode_query(["a query"]), model.encode_document(["one text", "another text"]))"""


def choose(settings: EmbedSettings) -> type[Recipe]:
    with suppress(InputError):  # sentence-transformers knows other layouts, and says what is wrong with the rest.
        if model_kind(settings.model) in KINDS:
            return PairsRecipe
    return EmbedRecipe


class EmbedRecipe(Recipe):
    settings: EmbedSettings

    def __init__(self, settings: EmbedSettings, peers: Peers) -> None:
        for name in ("freeze", "workers"):
            if getattr(settings, name):
                raise InputError(f"--{name} is for CLIP and SigLIP models, and {settings.model} is neither.")
        super().__init__(settings, peers)
        read = partial(read_pairs, columns=settings.columns, skip_bad_rows=settings.skip_bad_rows)
        self.dataset = read(self.table)
        self._eval_dataset = read(self.eval_table) if self.eval_table else None

    def load(self, device: torch.device) -> nn.Module:
        from wholebatch.recipes.embed.encoder import Encoder  # It takes seconds, which a bad file need not wait for.

        self._encoder = Encoder(self.settings, device)
        if self.settings.learn_scale:
            self._encoder.model.log_scale = nn.Parameter(torch.tensor([math.log(self.settings.scale)]))
        for table, dataset in ((self.table, self.dataset), (self.eval_table, self._eval_dataset)):
            if table and self.peers.rank == 0:
                survey(dataset, table.source, "texts", self._encoder.model.max_seq_length, self._count_cut)
        return self._encoder.model

    def objective(self) -> Objective:
        return info_nce(self._encoder.encode, **self._loss_options())

    def length(self, example: Example) -> int:
        most = self._encoder.model.max_seq_length * _CHARACTERS_PER_TOKEN
        return sum(min(len(text), most) for text in [example["query"], *self._candidates(example, 0)])

    def share(self, examples: list[Example], epoch: int) -> Share:
        queries = [example["query"] for example in examples]
        candidates = [self._candidates(example, epoch) for example in examples]
        documents = list(dict.fromkeys(text for texts in candidates for text in texts))
        batch: dict[str, Any] = {
            "query": self._encoder.rows(queries, "query"),
            "document": self._encoder.rows(documents, "document"),
            "query_id": _ids(queries),
            "document_id": _ids(documents),
            "positive_id": _ids([texts[0] for texts in candidates]),
        }
        sizes = {text: len(row["input_ids"]) for text, row in zip(documents, batch["document"].examples, strict=True)}
        tokens = sum(len(row["input_ids"]) for row in batch["query"].examples)
        return Share(batch, tokens + sum(sizes[text] for texts in candidates for text in texts))

    def evaluate(self, evaluator: Evaluator) -> dict[str, float]:
        """Each distinct query ranks all distinct positives and negatives. The loss is over batches in file order."""
        examples = list(self._eval_dataset or ())
        queries = _numbered(example["query"] for example in examples)
        documents = _numbered(text for example in examples for text in example["positives"] + example["negatives"])
        query_vectors = self._embed(evaluator, list(queries), "query")
        document_vectors = self._embed(evaluator, list(documents), "document")
        options = self._loss_options()
        if self.settings.learn_scale:
            options["scale"] = evaluator.call(lambda model, _: _learned_scale(model), None).item()
        total = 0.0
        for start in range(0, len(examples), self.settings.batch_size):
            rows = examples[start : start + self.settings.batch_size]
            candidates = [[documents[text] for text in self._candidates(row, 0)] for row in rows]
            index = partial(torch.tensor, device=query_vectors.device)
            query_ids, document_ids = index([queries[row["query"]] for row in rows]), index(sum(candidates, []))  # noqa: RUF017
            batch = {
                "query": {"vectors": query_vectors[query_ids], "ids": query_ids},
                "document": {"vectors": document_vectors[document_ids], "ids": document_ids},
                "positive_id": index([numbers[0] for numbers in candidates]),
            }
            total += len(rows) * float(sum(info_nce_part(None, batch, {"query": slice(None)}, **options).values()))
        relevant = torch.tensor([(queries[x["query"]], documents[text]) for x in examples for text in x["positives"]])
        metrics = {"loss": total / len(examples), **ranking_metrics(query_vectors, document_vectors, relevant)}
        return metrics | ({"scale": options["scale"]} if self.settings.learn_scale else {})

    def save(self, folder: Path) -> None:
        self._encoder.save(folder)

    def usage(self, export: str) -> Usage:
        return Usage("sentence-transformers", "sentence-similarity", _LOADING)

    def _loss_options(self) -> dict[str, Any]:
        scale = _learned_scale if self.settings.learn_scale else self.settings.scale
        return {"scale": scale, "symmetric": self.settings.symmetric, "dims": self.settings.dims or None}

    def _candidates(self, example: Example, epoch: int) -> list[str]:
        """The row's positive, then its hard negatives."""
        return turn(example["positives"], 1, epoch) + turn(example["negatives"], self.settings.negatives, epoch)

    def _embed(self, evaluator: Evaluator, texts: list[str], task: str) -> Tensor:
        shares = (evaluator.mine(texts[start : start + _EVAL_CHUNK]) for start in range(0, len(texts), _EVAL_CHUNK))
        return torch.cat([evaluator.encode(self._encoder.encode, self._encoder.rows(mine, task)) for mine in shares])

    def _count_cut(self, rows: dict[str, Any]) -> tuple[int, int]:
        documents = [text for key in ("positives", "negatives") for texts in rows[key] for text in texts]
        count = self._encoder.texts.count_cut
        cut = count(rows["query"], "query") + count(documents, "document")
        return cut, len(rows["query"]) + len(documents)


def _learned_scale(model: Any) -> Tensor:
    return model.log_scale.exp()


def _ids(texts: Sequence[str]) -> Tensor:
    return torch.tensor([text_id(text) for text in texts], dtype=torch.long)


def _numbered(texts: Any) -> dict[str, int]:
    return {text: number for number, text in enumerate(dict.fromkeys(texts))}
