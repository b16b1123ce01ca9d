"""Which split a file belongs to, by the words that `datasets` looks for in its path, and which split to read."""

import re
from collections.abc import Collection, Sequence
from pathlib import PurePath

from wholebatch.data.tables.roles import listing
from wholebatch.errors import InputError

_WORDS = {
    "train": ("train", "training"),
    "eval": ("validation", "valid", "val", "dev", "eval", "evaluation", "test", "testing"),
}
_USE = {word: use for use, words in _WORDS.items() for word in words}
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_HINT = re.compile(rf"({'|'.join(_USE)})(s|sets?|data|datasets?|split)?|h[eo]ldout|tst")
_FLAG = re.compile(rf"({'|'.join(_USE)})\w*=", re.IGNORECASE)  # A folder such as is_train=false.


def choose(available: Collection[str], split: str, exact: str, source: str) -> str:
    """`exact`, or the best for `split`. A name such as "train_sft" will do where it has no rival."""
    for name in [exact] if exact else _WORDS[split]:
        if name in available:
            return name
    rivals = ([name for name in available if word in _words(name)] for word in _WORDS[split])
    if not exact and len(near := next(filter(None, rivals), [])) == 1 and _uses(near[0]) == {split}:
        return near[0]
    kind = repr(exact) if exact else {"train": "train", "eval": "validation, dev or test"}[split]
    if not available:
        raise InputError(f"{source} has no {kind} split: none of its files names a split.")
    example = f"{source}{':' if ':' in source else '::'}{next(iter(available))}"
    raise InputError(f"{source} has no {kind} split, only {', '.join(available)}. Choose one, as in {example}")


def pick(names: Sequence[str], split: str, exact: str, source: str) -> list[str]:
    """Those of a folder's files, or a workbook's sheets, that make up the split. All, if none names a split."""
    # As the hub stores a data set. Other files there are what it was made from.
    stored = [name for name in names if PurePath(name).parent.name == "data" and _SHARD.match(PurePath(name).name)]
    stored = [name for name in stored if len(PurePath(name).parts) == 2]
    by_split: dict[str, list[str]] = {}
    for name in stored or names:
        by_split.setdefault(_split(name, exact, is_stored=bool(stored)), []).append(name)
    unsplit = by_split.pop("", [])
    if stored and len(by_split) == 1 and not exact and not _uses(next(iter(by_split))):
        return stored
    if unsplit and by_split and split == "train" and not exact and not any("train" in _uses(x) for x in by_split):
        raise InputError(f"{source} has no train split. If that is {listing(unsplit[:3])}, name it as the data.")
    if by_split or exact:
        chosen = by_split[name := choose(by_split, split, exact, source)]
        unclear = [file for file in stored or names if len(_uses(file)) > 1 and (file in chosen or split == "train")]
        unclear += [file for file in unsplit if _hints(file) & _uses(name) & {"train"}]
    else:
        chosen = unsplit
        alike = all(_hints(file) <= {split} for file in chosen) and split == "train"
        unclear = [] if alike or len({frozenset(_hints(x)) for x in chosen}) == 1 else list(filter(_hints, chosen))
    if unclear := unclear or list(filter(_FLAG.search, chosen)):
        raise InputError(
            f"{source}: it is unclear which split {listing(unclear[:3])} belongs to. Name what to read, or rename it "
            "so that its path has just one of the words train, validation and test."
        )
    return chosen


def _split(name: str, exact: str, is_stored: bool) -> str:
    if (shard := _SHARD.match(PurePath(name).name)) and (is_stored or _uses(shard[1]) or shard[1] == exact):
        return shard[1] if is_stored else shard[1].lower()
    words = _words(name)
    return exact if exact in words else next((word for word in reversed(words) if word in _USE), "")


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", name.lower())


def _uses(name: str) -> set[str]:
    return {_USE[word] for word in _words(name) if word in _USE}


def _hints(name: str) -> set[str]:
    """The uses that a person would see in a name such as "testset" or "myTrainData", and `datasets` does not."""
    found = map(_HINT.fullmatch, _words(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))
    return {_USE.get(match[1], "eval") for match in found if match}
