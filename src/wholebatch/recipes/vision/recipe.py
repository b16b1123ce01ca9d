"""The part of a recipe that is the same for all rows of a caption and some images."""

import os
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch.data import images
from wholebatch.data.captions import Data
from wholebatch.data.tables import Table
from wholebatch.data.tables.digests import rows_hash
from wholebatch.data.truncation import count_truncated
from wholebatch.distributed.communicator import Communicator
from wholebatch.losses.towers import by_row
from wholebatch.models import loading
from wholebatch.models.towers import Towers
from wholebatch.recipes.vision.inputs import Inputs
from wholebatch.recipes.vision.settings import VisionSettings
from wholebatch.training import processes
from wholebatch.training.card import Usage
from wholebatch.training.recipe import Evaluator, Example, Recipe

_MOST_WORKERS = 8  # More threads would mostly wait for the interpreter.
_SAMPLED_ROWS = 256  # Whose tokens a resumed run compares.
_LOADING = """from PIL import Image
from transformers import AutoModel, AutoProcessor

model, processor = AutoModel.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
images = [Image.open("a.png"), Image.open("b.png")]
inputs = processor(text=["a caption"], images=images, padding="max_length", truncation=True, return_tensors="pt")
scores = model(**inputs).logits_per_text"""


@dataclass(frozen=True)
class Encoded:
    """A batch of all processes' rows, with unit vectors of shape [rows, width] and [rows, images, width]."""

    examples: list[Example]
    """Without their captions."""
    captions: Tensor
    images: Tensor
    ids: Tensor
    """For each row, the ids of its caption and its images."""


class VisionRecipe(Recipe):
    settings: VisionSettings

    def __init__(self, settings: VisionSettings, comm: Communicator) -> None:
        super().__init__(settings, comm)
        images.raise_pillow_limit()
        self._workers = ThreadPoolExecutor(settings.workers or _default_workers(), "wholebatch-images")
        try:
            self.data = self.read(self.table, self._workers)
            self.eval_data = self.read(self.eval_table, self._workers) if self.eval_table else None
        except BaseException:
            self.close()
            raise
        self.dataset = self.data.rows

    @abstractmethod
    def read(self, table: Table, workers: Executor) -> Data:
        """The table's sound rows, each with its `caption` and the ids from `ImageColumns.checked`."""

    def load(self, device: torch.device) -> nn.Module:
        settings = self.settings
        self.towers = Towers(settings.model, settings.max_length, **loading.load_options(settings, device))
        self.towers.choose_trained(settings, settings.freeze)
        for data in filter(None, [self.data, self.eval_data]):
            source = data.image_columns.table.source
            count_truncated(data.rows, source, "captions", self.towers.max_length, self._count_cut, self.gather)
        return self.towers.model

    def inputs(self) -> dict[str, Any]:
        captions = self.dataset[:_SAMPLED_ROWS]["caption"]
        return {"the rows and images of --data": rows_hash(self.dataset)} | self.towers.describe(captions)

    def usage(self, export: str) -> Usage:
        return Usage("transformers", "zero-shot-image-classification", _LOADING)

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)

    def prepared(self, examples: Sequence[Example]) -> Inputs:
        """Of training rows."""
        return Inputs(examples, self.data.image_columns, self.towers, self._with_dropout)

    def encoded(self, evaluator: Evaluator, data: Data) -> Iterator[Encoded]:
        """Batches in file order."""
        size, comm = self.settings.batch_size, evaluator.comm
        for start in range(0, len(data.rows), size):
            with comm.propagate_errors():
                mine = evaluator.load(data.rows, range(len(data.rows))[start : start + size])
                streams = Inputs(mine, data.image_columns, self.towers).streams()
                own_ids = {name: ids for name, ids in streams.items() if isinstance(ids, Tensor)}
                numbers = [{name: value for name, value in row.items() if name != "caption"} for row in mine]
                everyone, rows = zip(*comm.all_gather_or_raise((own_ids, numbers)), strict=True)
            batch = {
                "caption": evaluator.encode(self.towers.encode_caption, streams["caption"]),
                "image": evaluator.encode(self.towers.encode_image, streams["image"]),
            }
            batch |= {
                name: torch.cat([ids[name] for ids in everyone]).to(batch["image"].device) for name in everyone[0]
            }
            examples = [row for theirs in rows for row in theirs]
            yield Encoded(examples, *by_row(batch, data.image_columns.columns), batch["row_ids"])

    @cached_property
    def _with_dropout(self) -> set[str]:
        """Not known in `load`, since the loop applies --dropout afterwards."""
        return set(filter(self.towers.has_dropout, ["text", "image"]))

    def _count_cut(self, rows: dict[str, Any]) -> tuple[int, int]:
        return self.towers.count_cut(rows["caption"]), len(rows["caption"])


def _default_workers() -> int:
    return max(1, min(_MOST_WORKERS, processes.cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))
