"""`wholebatch score`."""

import dataclasses
import json
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from wholebatch._errors import InputError, Notice, printable

if TYPE_CHECKING:
    from wholebatch.recipes.prefer.scoring import Scores


@dataclasses.dataclass(kw_only=True)
class Flags:
    """Score images for a caption, with a model from `wholebatch prefer` or any CLIP or SigLIP model."""

    images: Annotated[list[str], tyro.conf.Positional, tyro.conf.arg(metavar="IMAGE ...", help_behavior_hint="")]
    """Image files."""
    model: str
    """Hub name or folder."""
    caption: str
    """What the images should show."""
    json: bool = False
    """Print one JSON object instead of a table."""


def score(argv: list[str]) -> int:
    flags = tyro.cli(Flags, args=argv, prog="wholebatch score")
    if flags.model.startswith((".", "/", "~")) and not Path(flags.model).expanduser().is_dir():
        raise InputError(f"--model {flags.model} is not a folder.")
    import transformers

    from wholebatch.recipes.prefer import scoring
    from wholebatch.recipes.vision.images import raise_pillow_limit

    transformers.logging.disable_progress_bar()
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always", Notice)
        raise_pillow_limit()
        result = scoring.score(flags.model, flags.caption, flags.images)
    for warning in heard:
        print(f"notice: {printable(str(warning.message))}", file=sys.stderr)
    if flags.json:
        print(json.dumps({"images": flags.images, **dataclasses.asdict(result)}))
    else:
        print(_table([printable(name).replace("\n", "\\n") for name in flags.images], result))
    return 0


def _table(names: list[str], result: "Scores") -> str:
    lines = [f"{'score':>9}  probability  image"]
    for name, score, probability in zip(names, result.scores, result.probabilities, strict=True):
        lines.append(f"{score:9.4f}  {probability:11.4f}  {name}")
    if result.preferred is None:
        lines.append(f"A tie: the best two are within the threshold of {result.tie_threshold:.4f}.")
    elif len(names) > 1:
        lines.append(f"Preferred: {names[result.preferred]}")
    return "\n".join(lines)
