"""From a process's share of a batch to its micro-batches."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from wholebatch._errors import notice
from wholebatch.batching import nest, shares
from wholebatch.batching.layout import Layout
from wholebatch.batching.plan import Limits, cost, plan, runs
from wholebatch.batching.prefixes import Prefixes
from wholebatch.batching.shares import Part, Piece, Rows, Window
from wholebatch.batching.sizing import Micro, Sizer
from wholebatch.parallel.peers import Peers


@dataclass
class Cutter:
    sizer: Sizer
    peers: Peers
    lockstep: bool
    forced: int | None = None
    """For `Step.check`: 1 leaves every part whole, and 2 cuts at least once."""
    _told_uncounted: bool = False

    def passes(self, stream: str, share: Any, layout: Layout) -> list[Micro]:
        """The micro-batches of one stream, collated and prepared. In lockstep every process gets equally many."""
        parts = shares.parts(share)
        lengths, planned = [], []
        ready: dict[tuple[int, ...], tuple[Any, int]] = {}
        for index, part in enumerate(parts):
            sizes, limits = self._measure(stream, part, layout)
            lengths.append(sizes)
            cut = plan(sizes, limits, layout.padding == "packed") if part.cuttable else [list(range(part.size))]
            if len(cut) > 1 and (shared := self._by_prefix(stream, part, sizes, layout)):
                cut = [list(rows) for rows in shared]
                ready |= {(index, *rows): prepared for rows, prepared in shared.items()}
            planned += [(index, rows) for rows in cut]
        wanted = max(len(planned), self.forced or 0) if parts else 0
        lockstep = self.lockstep or layout.lockstep
        if lockstep:
            wanted = max(self.peers.exchange(wanted))
        while 0 < len(planned) < wanted:
            at = max(range(len(planned)), key=lambda i: len(planned[i][1]) * parts[planned[i][0]].cuttable)
            index, rows = planned[at]
            if len(rows) < 2 or not parts[index].cuttable:
                break
            planned[at : at + 1] = [(index, rows[: len(rows) // 2]), (index, rows[len(rows) // 2 :])]
        micros = []
        for index, rows in planned:
            sizes = [lengths[index][row] for row in rows]
            padded = cost(sizes, layout.padding == "packed")
            batch, tokens = ready.get((index, *rows)) or (layout.prepare(parts[index].take(rows)), padded)
            micros.append(Micro(stream, batch, rows, index, tokens, max(sizes), parts[index].cuttable))
            self.peers.meter.counts.update(padded_tokens=padded, tokens=sum(sizes))
        if lockstep and any(self.peers.exchange(len(micros) < wanted)):
            filler = Micro(stream, layout.prepare(self.sample(share)), [], -1, 0, 0, filler=True)
            micros += [replace(filler) for _ in range(wanted - len(micros))]
        return micros

    def sample(self, share: Any) -> Any:
        """A few rows of the first process that has any, the same on every process."""
        parts = shares.parts(share)
        holders = self.peers.exchange(bool(parts))
        if not any(holders):
            return None
        rows = None
        if self.peers.rank == holders.index(True):
            part = parts[0]
            rows = nest.fresh(part.take(range(min(2, part.size) if part.cuttable else part.size)), torch.device("cpu"))
        return self.peers.exchange(rows)[holders.index(True)]

    def streams(self, batch: Any, layouts: Mapping[str, Layout]) -> dict[str, Any]:
        """A coupled batch of any form as one share per stream. `layouts` has the streams that will be encoded."""
        if isinstance(batch, Rows):
            batch = Window(self._collate(batch, layouts) if batch else [])
        if isinstance(batch, Window):
            items = [self.streams(item, layouts) for item in batch]
            names = dict.fromkeys(name for item in items for name in item)
            return {name: Window(item[name] for item in items if name in item) for name in names}
        if batch is None or (isinstance(batch, list | tuple) and not batch):
            return {}
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"A coupled loss takes a mapping with the streams {list(layouts)}, not a {type(batch).__name__}."
            )
        return dict(batch)

    def _by_prefix(
        self, stream: str, part: Part, lengths: list[int], layout: Layout
    ) -> dict[tuple[int, ...], tuple[Any, int]]:
        """The rows of each pass, with its prepared batch and its cost, if rows share enough to be cut by that."""
        ids = part.ids() if layout.shares() else None
        if ids is None or [len(row) for row in ids] != lengths or not (prefixes := Prefixes(ids)).worthwhile:
            return {}
        passes = {}
        for rows, tokens in prefixes.plan(self.sizer.limits(stream, counted=True, prefix=prefixes.common)):
            batch = layout.prepare(part.take(rows))
            if layout.width(batch) > tokens:  # Equal ids were not enough: positions differ, or it keeps its padding.
                return {}
            passes[tuple(rows)] = batch, tokens
        return passes

    def _collate(self, rows: Rows, layouts: Mapping[str, Layout]) -> list[Any]:
        """Collate consecutive runs of examples, each short enough for all its streams to be one pass each.

        The examples stay in order because nothing says which rows of a stream came from which of them.
        """
        if layouts and all(layout.padding != "kept" for layout in layouts.values()):
            return [rows.collate(rows.examples)]  # Such an objective knows its streams, and can cut them later.
        first = next(iter(layouts), "")
        lengths, limits = self._measure(first, shares.Examples(rows), Layout(), tell=False)
        pending = runs(len(rows), min(len(rows), max(len(plan(lengths, limits)), self.forced or 1)))[::-1]
        mappings = []
        while pending:
            run = pending.pop()
            needed = len(plan(lengths[run.start : run.stop], limits))
            if needed == 1:
                mapping = self.streams(rows.collate(rows.examples[run.start : run.stop]), layouts)
                for name in layouts.keys() & mapping.keys():
                    if not isinstance(mapping[name], Rows | Window) and (piece := Piece(mapping[name])).size:
                        needed = max(needed, len(plan(*self._measure(name, piece, Layout()))))
                        mapping[name] = piece
            if needed == 1 or len(run) == 1:
                mappings.append(mapping)
            else:
                pending += [run[part.start : part.stop] for part in runs(len(run), min(needed, len(run)))][::-1]
        return mappings

    def _measure(self, stream: str, part: Part, layout: Layout, tell: bool = True) -> tuple[list[int], Limits]:
        lengths = part.lengths(layout.padding)
        limits = self.sizer.limits(stream, counted=lengths is not None)
        if lengths is None:
            lengths = [part.guess()] * part.size
            if tell and self.sizer.given.tokens < math.inf:
                limits = replace(limits, rows=min(limits.rows, self.sizer.given.tokens))
                if not self._told_uncounted:
                    self._told_uncounted = True
                    notice(
                        "micro_tokens counts each row as one token where rows have no attention_mask or input_ids. "
                        "Use micro_rows, or Rows(..., length=)."
                    )
        return lengths, Limits() if self.forced == 1 else limits
