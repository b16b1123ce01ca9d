"""Measurements as one table and one plot."""

import math
from statistics import median

# Rounding differs between contenders, and AdamW carries it into the later steps.
_AGREEMENT = {"fp32": 1e-3, "bf16": 3e-2}
_HEAD = ["Work", "Contender", "Seconds", "Speed (least to most)", "Target", "Peak memory", "Of peak FLOP/s", "Loss"]


def _timed(records):
    """The first step warms up. Where it is the only one it counts, with the loading of the model."""
    return records[1:] or records


def speeds(records, over):
    """In each round, rows per second over those of another contender."""
    pairs = zip(_timed(records), _timed(over), strict=True)
    return [(ours["rows"] / ours["seconds"]) / (theirs["rows"] / theirs["seconds"]) for ours, theirs in pairs]


def _fixed(records):
    """The losses up to the first step that drew random numbers."""
    draws = [record.get("random", False) for record in records]
    fixed = records[: draws.index(True) if any(draws) else None]
    return [loss for record in fixed for loss in record.get("losses") or [record["loss"]]]


def disagreements(case):
    """The contenders whose losses are not those of the first."""
    (_, first), *others = case["records"].items()
    tolerance = _AGREEMENT[case["precision"]]
    return [
        f"{case['title']}: {name} has the losses {_fixed(records)}, not {_fixed(first)}"
        for name, records in others
        if case["same_rows"]
        and not all(math.isclose(*pair, rel_tol=tolerance) for pair in zip(_fixed(records), _fixed(first), strict=True))
    ]


def _comparisons(case, name):
    """The rivals of a contender, each with the speeds over it and the target."""
    names = list(case["records"])
    rivals = [rival for rival in names[:-1] if rival in case["targets"]]
    rivals = rivals * (name == names[-1]) if case["targets"] else names[:1] * (name != names[0])
    return [
        (rival, speeds(case["records"][name], case["records"][rival]), case["targets"].get(rival)) for rival in rivals
    ]


def _spread(values):
    return f"{median(values):.2f}×" + (f" ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else "")


def machines(results):
    """There are several if `--update` was used on another one."""
    return "; ".join(dict.fromkeys(case["machine"] for case in results["cases"].values()))


def table(results):
    lines = [_HEAD, ["---"] * len(_HEAD)]
    for case in results["cases"].values():
        for place, (name, records) in enumerate(case["records"].items()):
            seconds, found = median(record["seconds"] for record in _timed(records)), _comparisons(case, name)
            peak = case["rate"] * case["processes"][name]
            lines.append(
                [
                    "" if place else case["title"],
                    name,
                    f"{seconds:.3g}",
                    "; ".join(_spread(values) + f" {rival}" * (len(found) > 1) for rival, values, _ in found),
                    "; ".join(f"{aim:.3g}×" + ", missed" * (median(values) < aim) for _, values, aim in found if aim),
                    "" if case["together"] else f"{records[-1]['peak_bytes'] / 1e9:.2f} GB",
                    f"{records[-1]['flops'] / seconds / peak:.0%}" if "flops" in records[-1] else "",
                    "".join(f"{loss:.5f}" for loss in _fixed(records)[-1:]),
                ]
            )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(results, file):
    from matplotlib.figure import Figure

    bars = [
        (f"{case['title']}: {name} over {rival}", values, aim)
        for case in results["cases"].values()
        for name in case["records"]
        for rival, values, aim in _comparisons(case, name)
    ]
    figure = Figure(figsize=(11, 1.2 + 0.28 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for place, (_, values, aim) in enumerate(bars):
        middle = median(values)
        axes.barh(place, middle, xerr=[[middle - min(values)], [max(values) - middle]], color="#7fb0d8", capsize=2)
        axes.annotate(f"{middle:.2f}×", (0, place), (4, 0), textcoords="offset points", va="center", fontsize=8)
        if aim:
            axes.plot(aim, place, "D", color="#c0392b", markersize=5)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(bars)), [label for label, *_ in bars], fontsize=8)
    axes.set(ylim=(len(bars) - 0.4, -0.6), xlabel="Speed: median, least and most. Diamonds are targets.")
    figure.suptitle(machines(results), fontsize=9)
    figure.savefig(file, dpi=100)
