"""From a process's share of a batch to its micro-batches."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import torch

from wholebatch.batching import pytree, shares
from wholebatch.batching.budget import MemoryBudget, MicroBatch
from wholebatch.batching.input_spec import InputSpec
from wholebatch.batching.plan import Limits, cost, plan, runs
from wholebatch.batching.shares import Collated, Part, Piece, Rows, Window
from wholebatch.batching.tree import Branch, Cut, Shared
from wholebatch.batching.widths import token_inputs
from wholebatch.distributed.communicator import Communicator
from wholebatch.errors import notice

T = TypeVar("T")


@dataclass
class Draft:
    """One process's passes over a share, before the processes have evened out their numbers."""

    stream: str
    share: Any
    spec: InputSpec
    sharing: Callable[[list[Any]], Shared | None] | None
    parts: list[Part] = field(default_factory=list)
    lengths: list[list[int]] = field(default_factory=list)
    micros: list[MicroBatch] = field(default_factory=list)
    collated: list[MicroBatch] = field(default_factory=list)
    """If the passes are those of a tree: the rows as they were collated for it."""
    answers: list[tuple[Callable[[], Any], Any]] = field(default_factory=list)
    """The questions to the budget that the passes rest on, with its answers."""

    def ask(self, question: Callable[..., T], *args: Any) -> T:
        self.answers.append((partial(question, *args), answer := question(*args)))
        return answer

    @property
    def from_rows(self) -> bool:
        return any(isinstance(part, shares.Examples) for part in self.parts)


@dataclass
class MicroBatcher:
    budget: MemoryBudget
    comm: Communicator
    lockstep: bool
    fewest: int = 1
    """Passes for a share that can be cut. `Step.check` asks for 2."""
    together: Collection[str] = ()
    """Streams of which every process runs equally many passes, because of what the model does in them."""
    _told_uncounted: bool = False
    _drafts: dict[tuple[str, int], Draft] = field(default_factory=dict)

    def ahead(self, batch: Any, specs: Mapping[str, InputSpec], device: torch.device) -> None:
        """Do the host's part of `passes` for a batch that will not change. Any thread may call this, at any time."""
        streams = {"": batch} if "" in specs else batch if isinstance(batch, Mapping) else {}
        for stream in specs.keys() & streams.keys():
            draft = self._draft(stream, streams[stream], specs[stream])
            if device.type == "cuda":
                with torch.cuda.device(device):
                    for micro in draft.micros:
                        micro.batch = pytree.pinned(micro.batch)
            self._drafts[stream, id(streams[stream])] = draft

    def draft(self, stream: str, share: Any, spec: InputSpec) -> Draft:
        """The one that was made `ahead`, unless planning now would give other passes. It does not communicate."""
        draft = self._drafts.pop((stream, id(share)), None)
        return draft if draft and self._holds(draft, spec) else self._draft(stream, share, spec)

    def passes(self, draft: Draft, lockstep: bool = False) -> list[MicroBatch]:
        """The micro-batches of one stream, collated and prepared. In lockstep every process gets equally many."""
        micros, spec = draft.micros, draft.spec
        lockstep = lockstep or self.lockstep or spec.lockstep or draft.stream in self.together
        wanted = max(len(micros), self._fewest(draft.stream)) if micros else 0
        if lockstep:
            wanted = max(self.comm.all_gather_or_raise(wanted))
        micros = list(micros) if draft.collated else _split(draft, wanted)
        self.comm.timer.counts.update(tokens=sum(map(sum, draft.lengths)), padded_tokens=sum(x.tokens for x in micros))
        if lockstep and wanted and any(self.comm.all_gather_or_raise(len(micros) < wanted)):
            dummy = MicroBatch(draft.stream, _least(draft, self.sample(draft.share, spec.group_size)), is_dummy=True)
            micros += [replace(dummy) for _ in range(wanted - len(micros))]
        return micros

    def sample(self, share: Any, group_size: int = 1, most: int = 2) -> Any:
        """A few rows of the first process that has enough, the same on every process."""
        parts = shares.parts(share, group_size)
        part = max(parts, key=lambda part: min(part.size, most), default=None)
        sizes = self.comm.all_gather_or_raise(min(part.size, most) if part else 0)
        if not any(sizes):
            return None
        holder, rows = sizes.index(max(sizes)), None
        if part and self.comm.rank == holder:
            first = range(part.size)[: part.group_size * max(1, most // part.group_size)]
            rows = pytree.fresh(part.take(first), torch.device("cpu"))
        return self.comm.all_gather_or_raise(rows)[holder]

    def streams(self, batch: Any, specs: Mapping[str, InputSpec]) -> dict[str, Any]:
        """A coupled batch of any form as one share per stream. `specs` has the streams that will be encoded."""
        if "" in specs:
            return {"": batch}
        if isinstance(batch, Rows):
            batch = Window(self._collate(batch, specs) if batch else [])
        if isinstance(batch, Window):
            items = [self.streams(item, specs) for item in batch]
            names = dict.fromkeys(name for item in items for name in item)
            return {name: Window(item[name] for item in items if name in item) for name in names}
        if batch is None or (isinstance(batch, list | tuple) and not batch):
            return {}
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"A coupled loss takes a mapping with the streams {list(specs)}, not a {type(batch).__name__}."
            )
        return dict(batch)

    def _fewest(self, stream: str) -> int:
        return 1 if stream in self.budget.uncut else self.fewest

    def _draft(self, stream: str, share: Any, spec: InputSpec) -> Draft:
        draft = Draft(stream, share, spec, spec.sharing())
        if spec.padding != "kept":  # Trimming or packing each pass on a GPU would wait for it each time.
            share = pytree.fetched(share, lambda tensor: not tensor.is_floating_point())
        draft.parts = shares.parts(share, spec.group_size)
        for index, part in enumerate(draft.parts):
            lengths, limits = self._measure(stream, part, spec, draft=draft)
            draft.lengths.append(lengths)
            cut = plan(lengths, limits, spec.padding == "packed", part.group_size)
            draft.micros += [_collated(draft, index, rows) for rows in cut]
        if tree := self._as_tree(draft):
            draft.collated, draft.micros = [replace(micro, batch=None) for micro in draft.micros], tree
        else:
            for micro in draft.micros:
                micro.batch = spec.prepare(micro.batch)
        return draft

    def _holds(self, draft: Draft, spec: InputSpec) -> bool:
        """Whether drafting now would give the same passes, so that they do not depend on how the threads were timed."""
        same = draft.spec == spec and draft.sharing == spec.sharing()
        return same and all(question() == answer for question, answer in draft.answers)

    def _as_tree(self, draft: Draft) -> list[MicroBatch]:
        """The passes of the prefix tree, if the rows have enough in common, or a group is too long for a pass."""
        free = draft.parts and all(part.cuttable for part in draft.parts)
        shared = draft.sharing([micro.batch for micro in draft.micros]) if draft.sharing and free else None
        if not (shared and shared.tree.size):
            return []
        tree, carried, working = shared.tree, shared.tree.depth * shared.carried, shared.tree.depth * shared.working
        on_host = draft.ask(self.budget.offloads, carried + working)
        held = working + carried * (not on_host)
        uncut = max([tree.depth, *(x.tokens for x in draft.micros if len(x.rows) == draft.parts[x.part].group_size)])
        limits = draft.ask(self.budget.tree_limits, draft.stream, max(uncut, tree.given), uncut, held)
        if not tree.worthwhile and uncut <= limits.row:
            for micro in draft.micros:
                micro.divisible = True
            return []
        if (fewest := self._fewest(draft.stream)) > 1:
            most = math.ceil(tree.size / fewest)
            limits = replace(limits, tokens=min(limits.tokens, most), row=min(limits.row, most))
        cuts = tree.cut(limits)
        micros: list[MicroBatch] = []
        starts = [0, *accumulate(part.size for part in draft.parts)]
        prepared = shared.prepare(cuts, [draft.parts[micro.part].group_size for micro in draft.micros])
        for cut, (batch, reads, rows) in zip(cuts, prepared, strict=True):
            micro = MicroBatch(draft.stream, batch, tokens=cut.tokens, held=held, on_host=on_host, divisible=True)
            micro.longest = min(cut.tokens, max(stop for _, stop in cut.branches))
            micro.reads = [micros[index] for index in reads]
            micro.rows = [starts[draft.micros[at].part] + draft.micros[at].rows[row] for at, row in rows]
            micros.append(micro)
        return micros

    def _collate(self, rows: Rows, specs: Mapping[str, InputSpec]) -> list[Any]:
        """Collate consecutive runs of examples, each short enough for all its streams to be one pass each.

        The examples stay in order because nothing says which rows of a stream came from which of them.
        """
        if specs and all(spec.padding != "kept" for spec in specs.values()):
            return [rows.collate(rows.examples)]  # Such an objective knows its streams, and can cut them later.
        first = next(iter(specs), "")
        lengths, limits = self._measure(first, shares.Examples(rows), InputSpec(), tell=False)
        fewest = min(map(self._fewest, specs), default=self.fewest)
        pending = runs(len(rows), max(len(plan(lengths, limits)), fewest), rows.group_size)[::-1]
        mappings = []
        while pending:
            if not (run := pending.pop()):
                continue
            needed = len(plan(lengths[run.start : run.stop], limits))
            if needed == 1:
                mapping = self.streams(rows.collate(rows.examples[run.start : run.stop]), specs)
                for name in specs.keys() & mapping.keys():
                    if not isinstance(mapping[name], Rows | Window) and (piece := Piece(mapping[name])).size:
                        needed = max(needed, len(plan(*self._measure(name, piece, InputSpec()))))
                        mapping[name] = piece
            if needed == 1 or len(run) == rows.group_size:
                mappings.append(mapping)
            else:
                pending += [run[part.start : part.stop] for part in runs(len(run), needed, rows.group_size)][::-1]
        return mappings

    def _measure(
        self, stream: str, part: Part, spec: InputSpec, tell: bool = True, draft: Draft | None = None
    ) -> tuple[list[int], Limits]:
        lengths = part.lengths(spec.padding)
        question = partial(self.budget.limits, stream, lengths is not None)
        limits = draft.ask(question) if draft else question()
        if spec.alone and isinstance(part, shares.Examples):
            limits = replace(limits, rows=1)
            notice("Each row has a pass of its own, because padding would change its result.", once=True)
        if lengths is None:
            lengths = [part.guess()] * part.size
            if tell and self.budget.given.tokens < math.inf:
                limits = replace(limits, rows=min(limits.rows, self.budget.given.tokens))
                if not self._told_uncounted:
                    self._told_uncounted = True
                    notice(
                        "micro_tokens counts each row as one token where rows have no attention_mask or input_ids. "
                        "Use micro_rows, or Rows(..., length=)."
                    )
        return lengths, limits


def _least(draft: Draft, rows: Any) -> Any:
    """Some collated rows, prepared. Where rows can be cut, two tokens are enough, and whole ones might not fit."""
    shared = draft.sharing([rows]) if draft.sharing else None
    if not (shared and shared.tree.size):
        return draft.spec.prepare(rows)
    first = next(stop for _, stop in shared.tree.branches if stop)
    return shared.prepare([Cut([Branch(0, min(2, first))])], [draft.spec.group_size])[0].batch


def _split(draft: Draft, wanted: int) -> list[MicroBatch]:
    """The draft's passes, with the largest halved until there are that many, as far as their rows allow."""
    cut = [(micro.part, micro.rows) for micro in draft.micros]
    while 0 < len(cut) < wanted:
        at = max(range(len(cut)), key=lambda i: len(cut[i][1]) // draft.parts[cut[i][0]].group_size)
        index, rows = cut[at]
        if len(rows) == (group_size := draft.parts[index].group_size):
            break
        cut[at : at + 1] = [(index, rows[run.start : run.stop]) for run in runs(len(rows), 2, group_size)]
    ready = {id(micro.rows): micro for micro in draft.micros}
    new = {id(rows): _collated(draft, index, rows) for index, rows in cut if id(rows) not in ready}
    ready |= {key: replace(micro, batch=draft.spec.prepare(micro.batch)) for key, micro in new.items()}
    return [ready[id(rows)] for _, rows in cut]


def _collated(draft: Draft, index: int, rows: list[int]) -> MicroBatch:
    """A pass whose batch has yet to be prepared."""
    part, sizes, stream = draft.parts[index], [draft.lengths[index][row] for row in rows], draft.stream
    collated, tokens = part.take(rows), cost(sizes, draft.spec.padding == "packed")
    collated = draft.spec.after_collate(collated) if isinstance(part, shares.Examples) else collated
    # A flag's value counts too, since `output_router_logits=False` asks for another loss than `True` does.
    items = collated.items() if isinstance(collated, Mapping) else [(None, True)]
    keys = [(stream, key, value if isinstance(value, bool | None) else True) for key, value in items]
    lists = part.lists.items() if isinstance(part, Collated) and part.cuttable else ()
    uses = [((stream, *path) if stream else path, cut) for path, cut in lists if not cut or len(rows) < part.size]
    micro = MicroBatch(stream, collated, rows, index, tokens, max(sizes), part.cuttable, keys=keys, lists=uses)
    if inputs := token_inputs(collated):
        if isinstance(part, Collated) and len(rows) < part.size:  # One row that was cut out is not a flattened batch.
            inputs.setdefault("attention_mask", inputs["input_ids"])
        micro.collated, micro.reads_padding = inputs, draft.spec.reads_padding(collated)
    return micro
