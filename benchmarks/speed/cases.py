"""The comparisons. In each, the last contender is measured against each of the others, or all against the first."""

from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec

import torch

from benchmarks.speed import commands, core, dpo, embed, grpo, sft
from benchmarks.speed.workers import Contender


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    contenders: list[Contender]
    precision: str
    targets: dict[str, float] = field(default_factory=dict)
    """The speed that the last contender aims for, over each of these."""
    together: bool = False
    rounds: int | None = None
    same_rows: bool = True


def _peer(work, tokens, name="sentence-transformers"):
    return Contender(name, partial(embed.sentence_transformers, work, tokens))


def _ours(module, work, name="wholebatch", **options):
    return Contender(name, partial(module.wholebatch, work, **options))


def _trainer(work, rows, name="Trainer"):
    return Contender(name, partial(sft.trainer, work, rows))


def _fewer(work, times):
    return replace(work, rows=max(4, work.rows // times))


def headline(scale):
    for name, title, work, memory, target in [
        ("embed", "dropout on", scale.embed, scale.little, 2.5),
        ("embed-no-dropout", "dropout off", replace(scale.embed, dropout=False), scale.little, 1.7),
        ("embed-kept", "graphs kept", _fewer(scale.embed, 2), scale.much, 2.5),
    ]:
        pair = [_peer(work, scale.peer_tokens), _ours(embed, work, memory=memory)]
        title = f"embed, batch {work.rows}, {title}, {memory / 1e9:g} GB"
        yield Case(name, title, pair, work.precision, {pair[0].name: target})

    work, rows = scale.sft, scale.trainer_rows
    peers = [_trainer(work, rows), *[Contender("TRL", partial(sft.trl, work, rows, True))] * bool(find_spec("trl"))]
    yield Case("sft", f"sft, batch {work.rows}", [*peers, _ours(sft, work)], work.precision, {"Trainer": 1.6, "TRL": 2})
    work = replace(work, system=scale.system_tokens)
    pair = [_trainer(work, rows), _ours(sft, work)]
    yield Case("sft-system", f"sft, system prompt of {work.system} tokens", pair, work.precision, {"Trainer": 2.8})
    for name, title, work, target, rounds in [
        ("sft-turns", "short turns of an agent", scale.turns, 5.5, None),
        ("sft-transcript", "turns of one transcript", scale.transcript, 8, 0),
    ]:
        pair = [_trainer(work, 1), _ours(sft, work)]
        yield Case(name, f"sft, {work.rows} {title}", pair, work.precision, {"Trainer": target}, rounds=rounds)

    if find_spec("trl"):
        work, memory = scale.dpo, 3.5e9  # Under TRL's peak. By default, passes take more where there is room.
        pair = [Contender("TRL", partial(dpo.trl, work, 1)), _ours(dpo, work, memory=memory)]
        yield Case(
            "dpo", f"dpo, {work.rows} pairs and their reference, {memory / 1e9:g} GB", pair, work.precision, {"TRL": 2}
        )
        for name, title, work, read, rows, target, rounds in [
            ("grpo", "answers", scale.grpo, grpo.answers, 2, 2, None),
            ("grpo-transcripts", "trials of an agent's task", scale.trials, grpo.trials, 1, None, 1),
        ]:
            pair = [
                Contender(x, partial(grpo.trainer, work, read, n)) for x, n in (("TRL", rows), ("wholebatch", None))
            ]
            title = f"GRPO's update, {work.rows} {title}"
            yield Case(name, title, pair, work.precision, {"TRL": target} if target else {}, rounds=rounds)

    if all(map(find_spec, ["datasets", "tyro"])):
        pair = [
            Contender("Trainer", partial(commands.trainer, scale.sft, rows)),
            Contender("wholebatch", partial(commands.wholebatch, scale.sft)),
        ]
        title = f"The whole sft command, {commands.STEPS} steps of {scale.sft.rows} rows"
        yield Case("sft-command", title, pair, "fp32", {"Trainer": 1})


def scaling(scale):
    for module, work, options in [
        (embed, _fewer(scale.embed, 4), {"memory": scale.much / 2}),
        (sft, _fewer(scale.sft, 2), {}),
    ]:
        if torch.cuda.device_count() != 1:
            name, work = module.__name__.rpartition(".")[2], replace(work, dropout=False)
            one = replace(_ours(module, work, "one process", **options), threads=1)
            pair = [one, replace(one, name="two processes", processes=2)]
            yield Case(
                f"{name}-two", f"{name}, batch {work.rows}, one thread each", pair, work.precision, {one.name: 1.85}
            )

    work = replace(scale.sft, rows=2)
    pair = [
        Contender(name, partial(core.one_pass, work, name != "wholebatch")) for name in ("plain loop", "wholebatch")
    ]
    yield Case("one-pass", "One pass of 2 rows", pair, work.precision, {"plain loop": 1 / 1.03}, True, 5 * scale.rounds)

    rows, width = scale.loss_shape
    alone = [Contender("wholebatch", partial(core.large_loss, rows, width))]
    yield Case("large-loss", f"InfoNCE, batch {rows:,}, width {width}", alone, "fp32", rounds=1)

    work = _fewer(scale.embed, 4)
    pair = [_ours(embed, replace(work, rows=n), f"batch {n}", memory=scale.little) for n in (work.rows, 10 * work.rows)]
    title, targets = "embed, ten times the batch", {pair[0].name: 1 / 1.15}
    yield Case("large-batch", title, pair, work.precision, targets, rounds=min(2, scale.rounds), same_rows=False)

    if all(map(find_spec, ["datasets", "tyro"])):
        sizes, work = (scale.data_rows, 10 * scale.data_rows), _fewer(work, 2)
        pair = [Contender(f"{n:,} rows", partial(embed.command, work, n, scale.little)) for n in sizes]
        title, targets = "The embed command, ten times the data", {pair[0].name: 1 / 1.15}
        yield Case("large-data", title, pair, work.precision, targets, same_rows=False)


def precisions(scale):
    for precision in ("fp32", "bf16"):
        first, second = (replace(work, precision=precision) for work in scale.both_precisions)
        small = "" if first.model == scale.embed.model else ", very small model"
        if first != scale.embed:
            pair = [_peer(first, scale.peer_tokens), _ours(embed, first, memory=scale.little)]
            yield Case(f"embed-{precision}", f"embed in {precision}, batch {first.rows}{small}", pair, precision)
            pair = [_trainer(second, scale.trainer_rows), _ours(sft, second)]
            yield Case(f"sft-{precision}", f"sft in {precision}, batch {second.rows}{small}", pair, precision)


def levers(scale):
    """Each contender has the levers of those before it."""
    work = _fewer(scale.embed, 4)
    steps = [
        _ours(embed, work, "sorted passes", memory=scale.little, fast=False),
        _ours(embed, work, "+ cheaper dropout", memory=scale.little),
        _ours(embed, work, "+ all graphs kept", memory=scale.much),
    ]
    yield Case(
        "embed-levers", f"Levers of embed, batch {work.rows}", [_peer(work, scale.peer_tokens), *steps], work.precision
    )

    work, allowed = _fewer(scale.sft, 4), []
    steps = [_ours(sft, work, "sorted passes", fast=False)]
    for paths in [["trim", "pack"], ["head"], ["share"], ["lora"], ["attention"], ["rotary", "tail"]]:
        allowed = allowed + paths
        steps.append(_ours(sft, work, "+ " + ", ".join(paths), fast=allowed))
    yield Case("sft-levers", f"Levers of sft, batch {work.rows}", steps, work.precision, together=True)


def settings(scale):
    """What the settings above were chosen from."""
    work, best = _fewer(scale.embed, 4), scale.peer_tokens
    peers = [_peer(work, n, f"{n} tokens") for n in (best, best // 2, best * 2, best * 4)]
    yield Case("peer-tokens", "sentence-transformers' pass size", peers, work.precision)
    ours = [
        _ours(embed, work, f"{n or 'own'} tokens", memory=scale.little, micro_tokens=n)
        for n in (None, best // 2, best * 2)
    ]
    yield Case("embed-tokens", "embed's pass size", ours, work.precision)

    best = scale.trainer_rows
    for name, work in [
        ("trainer", _fewer(scale.sft, 2)),
        ("system", replace(_fewer(scale.sft, 4), system=scale.system_tokens)),
    ]:
        yield Case(
            f"{name}-rows",
            f"Trainer's micro-batch, {work.system} tokens of system prompt",
            [_trainer(work, n, f"{n} rows") for n in (best, best // 2, best * 2)],
            work.precision,
        )
    peers = [_trainer(scale.turns, n, f"{n} rows") for n in (1, 2)]
    yield Case("turns-rows", "Trainer's micro-batch, short turns of an agent", peers, scale.turns.precision)
    work = _fewer(scale.sft, 2)
    if find_spec("trl"):
        peers = [
            Contender(f"{n} rows{', padding-free' * free}", partial(sft.trl, work, n, free))
            for n, free in [(best, True), (best // 2, True), (best * 2, True), (best, False)]
        ]
        yield Case("trl-rows", "TRL's micro-batch", peers, work.precision)
        peers = [Contender(f"{2 * n} rows", partial(dpo.trl, _fewer(scale.dpo, 2), n)) for n in (1, 2, 4)]
        yield Case("dpo-rows", "DPOTrainer's micro-batch", peers, scale.dpo.precision)
        peers = [
            Contender(
                f"{n} of {together} rows", partial(grpo.trainer, _fewer(scale.grpo, 2), grpo.answers, n, together)
            )
            for n, together in [(2, 4), (1, 4), (4, 4), (2, 16), (4, 16)]
        ]
        yield Case("grpo-rows", "GRPOTrainer's micro-batch and generation batch", peers, scale.grpo.precision)
    ours = [
        _ours(sft, work, f"{n or 'own'} tokens", micro_tokens=n)
        for n in (None, scale.peer_tokens, scale.peer_tokens * 4)
    ]
    yield Case("sft-tokens", "sft's pass size", ours, work.precision, together=True)
    compiled = _ours(
        sft, work, "compiled blocks and norms", fast=["pack", "share", "attention", "head", "rotary"], compiled=True
    )
    yield Case("compile", "torch.compile in place of lora, norm and tail", [_ours(sft, work), compiled], work.precision)


GROUPS = {group.__name__: group for group in (headline, scaling, precisions, levers, settings)}
