"""Some rows' captions and images, each tokenised or decoded once, as the streams that the losses take."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wholebatch.batching.shares import Rows
from wholebatch.data.image_columns import ImageColumns
from wholebatch.losses.identity import text_id
from wholebatch.models.towers import Towers


class TowerInputs:
    """`with_dropout` has the towers, `text` or `image`, whose repeats must each be encoded, for their own draws."""

    def __init__(
        self, examples: Sequence[Any], image_columns: ImageColumns, towers: Towers, with_dropout: Collection[str] = ()
    ) -> None:
        self._towers, self._sides = towers, len(image_columns.roles)
        self._ids = [_row_ids(example, self._sides, with_dropout) for example in examples]
        self._caption_at: dict[int, int] = {}
        self._image_at: dict[int, int] = {}
        self._order = _repeats_together(self._ids)
        captions: list[str] = []
        wanted: dict[int, dict[int, int]] = defaultdict(dict)
        for row in self._order:
            caption, *images = self._ids[row]
            if caption not in self._caption_at:
                self._caption_at[caption] = len(captions)
                captions.append(examples[row]["caption"])
            for side, image in enumerate(images):
                if image not in self._image_at:
                    wanted[examples[row]["row"]][side] = self._image_at[image] = len(self._image_at)
        self._tokens, self._lengths = towers.tokenise(captions) if captions else ({}, [])
        self._width = self._tokens["input_ids"].shape[1] if captions else 0
        self._pixels = towers.blank(len(self._image_at))
        slots = self._pixels.numpy()
        image_columns.each(wanted, lambda at, picture: slots.__setitem__(at, towers.pixels(picture)))

    @property
    def tokens(self) -> int:
        """Caption tokens and image patches, with repeats counted, so that it does not depend on the layout."""
        patches = self._sides * self._towers.image_tokens
        return sum(self._lengths[self._caption_at[ids[0]]] + patches for ids in self._ids)

    def streams(self) -> dict[str, Any]:
        """A batch for a coupled loss, which cuts captions and images separately."""
        lengths = [self._width] * len(self._lengths) if self._towers.kind == "siglip" else self._lengths
        collate = partial(self._towers.collate, self._tokens)
        return {
            "caption": Rows(range(len(lengths)), collate, length=lengths.__getitem__),
            "image": Rows(range(len(self._pixels)), self._images, length=lambda _: self._towers.image_tokens),
            **self._id_streams(self._caption_at, self._image_at, self._ids),
        }

    def rows(self, columns: Mapping[str, Tensor]) -> Rows:
        """A batch for a mean over rows, with further `columns`. Rows cost alike, so a pass is a range of them."""
        length = self._width + self._sides * self._towers.image_tokens
        return Rows(self._order, partial(self._collate, columns), length=lambda _: length)

    def _collate(self, columns: Mapping[str, Tensor], rows: list[int]) -> dict[str, Any]:
        ids = [self._ids[row] for row in rows]
        captions = dict.fromkeys(row[0] for row in ids)
        images = sorted({image for row in ids for image in row[1:]}, key=self._image_at.__getitem__)
        return {
            "caption": self._towers.collate(self._tokens, [self._caption_at[caption] for caption in captions]),
            "image": self._images([self._image_at[image] for image in images]),
            **self._id_streams(captions, images, ids),
            **{name: column[rows] for name, column in columns.items()},
        }

    def _images(self, places: list[int]) -> Tensor:
        """A view where the rising `places` allow one: a step collates all its passes at its start."""
        first, last = places[0], places[-1]
        return self._pixels[first : last + 1] if last - first + 1 == len(places) else self._pixels[places]

    def _id_streams(self, captions: Collection[int], images: Collection[int], ids: list[list[int]]) -> dict[str, Any]:
        whole = partial(torch.tensor, dtype=torch.long)
        row_ids = whole(ids).view(-1, 1 + self._sides)
        return {"caption_id": whole(list(captions)), "image_id": whole(list(images)), "row_ids": row_ids}


def _row_ids(example: Mapping[str, Any], sides: int, with_dropout: Collection[str]) -> list[int]:
    row = example["row"]
    images = [row * sides + side if "image" in with_dropout else example[f"image_id_{side}"] for side in range(sides)]
    return [row if "text" in with_dropout else text_id(example["caption"]), *images]


def _repeats_together(ids: list[list[int]]) -> list[int]:
    """An order of the rows in which those linked by captions and images are neighbours.

    Rows that share nothing come first, since the step judges a pass's memory by its first one.
    """
    parent = list(range(len(ids)))

    def root(row: int) -> int:
        while parent[row] != row:
            parent[row] = parent[parent[row]]
            row = parent[row]
        return row

    first: dict[tuple[bool, int], int] = {}
    for row, parts in enumerate(ids):
        for place, part in enumerate(parts):
            parent[root(row)] = root(first.setdefault((place > 0, part), row))
    roots = [root(row) for row in range(len(ids))]
    sizes = Counter(roots)
    return sorted(range(len(ids)), key=lambda row: (sizes[roots[row]], roots[row], first[False, ids[row][0]]))
