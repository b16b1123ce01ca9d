"""A flag that is given twice. tyro would keep the last."""

import shlex

from wholebatch.errors import InputError


def without_repeats(argv: list[str]) -> list[str]:
    """`--data a --data b` as `--data a,b`, and likewise for all data and `--columns`. Other flags must agree."""
    groups: list[list[str]] = [[""]]
    for word in argv:
        name = word.partition("=")[0]
        if name.startswith("--") and " " not in name:
            groups.append([word])
        else:
            groups[-1].append(word)
    kept: dict[str, list[str]] = {}
    for words in groups:
        name, values = _parts(words)
        earlier, before = _parts(first := kept.setdefault(key := name.replace("--no-", "--"), words))
        if (earlier, before) == (name, values):
            continue
        if not (name.endswith(("-data", "--columns")) and len(before) == len(values) == 1):
            raise InputError(f"{key} is given twice: as {shlex.join(first)} and as {shlex.join(words)}. Keep one.")
        kept[key] = [f"{name}={before[0]},{values[0]}"]
    return [word for words in kept.values() for word in words][1:]


def _parts(words: list[str]) -> tuple[str, list[str]]:
    name, *attached = words[0].split("=", 1)
    return name.replace("_", "-"), [*attached, *words[1:]]
