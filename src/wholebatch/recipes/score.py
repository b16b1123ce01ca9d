"""`wholebatch score`."""

import dataclasses
import json
import mimetypes
import os
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from wholebatch.errors import InputError, Notice, printable, require_text

if TYPE_CHECKING:
    from wholebatch.models.scorer import Scores


@dataclasses.dataclass(kw_only=True)
class Flags:
    """Score images for a caption, with a model from `wholebatch prefer` or any CLIP or SigLIP model."""

    images: Annotated[list[str], tyro.conf.Positional, tyro.conf.arg(metavar="IMAGE ...", help_behavior_hint="")]
    """Image files."""
    model: str
    """Hub name or folder."""
    revision: str | None = None
    """Branch, tag or commit of a model on the hub."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    ignore_remote_code: bool = False
    """Run transformers' own class in place of that code."""
    caption: Annotated[list[str], tyro.conf.UseAppendAction, tyro.conf.arg(help_behavior_hint="(required)")]
    """What the images should show. Repeat the flag to score them for each of several captions."""
    json: Annotated[Path | None, tyro.conf.arg(metavar="FILE", help_behavior_hint="")] = None
    """Also write the result as JSON."""


def score(argv: list[str]) -> int:
    flags = tyro.cli(Flags, args=argv, prog="wholebatch score")
    for name in ("--model", "--json"):
        if sum(word.partition("=")[0] == name for word in argv) > 1:
            raise InputError(f"{name} is given twice. Keep one.")
    if not flags.caption:
        raise InputError("--caption is required. Give what the images should show.")
    require_text(flags.model, *flags.caption, str(flags.json))
    flags.model, flags.json = os.path.expanduser(flags.model), flags.json and flags.json.expanduser()
    if flags.model.startswith((".", "/", "~")) and not os.path.isdir(flags.model):
        raise InputError(f"--model {flags.model} is not a folder.")
    if flags.revision and os.path.isdir(flags.model):
        raise InputError(f"--revision is for a model on the hub, and {flags.model} is a folder.")
    if flags.json and (mimetypes.guess_type(flags.json)[0] or "").startswith("image/"):
        raise InputError(f"--json takes the file to write, and {flags.json} is an image. Name one such as scores.json.")
    import transformers

    from wholebatch.data.images import raise_pillow_limit
    from wholebatch.models import scorer

    transformers.logging.disable_progress_bar()
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always", Notice)
        raise_pillow_limit()
        options = {name: getattr(flags, name) for name in ("revision", "trust_remote_code", "ignore_remote_code")}
        results = {caption: scorer.score(flags.model, caption, flags.images, **options) for caption in flags.caption}
    for warning in heard:
        print(f"notice: {printable(str(warning.message))}", file=sys.stderr)
    names, several = [printable(name).replace("\n", "\\n") for name in flags.images], len(results) > 1
    print("\n\n".join(f"{printable(caption)}\n" * several + _table(names, x) for caption, x in results.items()))
    records = {caption: {"images": flags.images, **dataclasses.asdict(x)} for caption, x in results.items()}
    if flags.json:
        try:
            flags.json.parent.mkdir(parents=True, exist_ok=True)
            flags.json.write_text(json.dumps(records if several else records[flags.caption[0]], indent=2) + "\n")
        except OSError as error:
            raise InputError(f"Cannot write {flags.json}: {error.strerror}.") from None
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
