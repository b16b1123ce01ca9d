"""The model card: a `README.md` that says where a saved model comes from and how to load it."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import yaml

from wholebatch._errors import printable
from wholebatch.training.settings import Settings, flag


@dataclass(frozen=True)
class Usage:
    """How a saved folder is used: the hub's names for its library and its task, and code that loads `folder`."""

    library: str
    task: str
    code: str


def text(settings: Settings, usage: Usage, rows: int, step: int, evaluations: Sequence[Mapping[str, Any]]) -> str:
    """The card of the model after `step`."""
    header: dict[str, Any] = {"library_name": usage.library, "pipeline_tag": usage.task, "tags": ["wholebatch"]}
    if not os.path.exists(os.path.expanduser(settings.model)):
        header["base_model"] = settings.model
    public = settings.public()
    model = _span(public["model"])
    flags = {flag(name)[2:]: value for name, value in settings.decisive().items() if value not in (None, ())}
    flags |= {
        "model": public["model"],
        "revision": settings.revision,
        "steps": settings.steps,
        "epochs": settings.epochs,
    }
    unused = {flag(name)[2:] for name in settings.unused()}
    flags = {name: value for name, value in flags.items() if value is not None and name not in unused}
    blocks = [
        f"---\n{_yaml(header)}\n---",
        f"# Fine-tuned from {model}",
        f"Trained by `wholebatch {settings.command}` {version('wholebatch')} for {_counted(step, 'step')}, "
        f"on {_sources(public['data'])} ({_counted(rows, 'row')}).",
        "## Use",
        _fence("python", f'folder = "path/to/this/folder"\n\n{usage.code}'),
        *_evaluation(settings, [line for line in evaluations if line["step"] in (0, step)]),
        "## Settings",
        _fence("yaml", _yaml(flags)),
    ]
    return "\n\n".join(blocks) + "\n"


def _evaluation(settings: Settings, lines: Sequence[Mapping[str, Any]]) -> list[str]:
    if not lines:
        return []
    sources = [_sources(value) for name, value in settings.public().items() if name.endswith("_data") and value]
    table = [["Metric", *("After" if line["step"] else "Before" for line in lines)], ["---"] * (1 + len(lines))]
    for name in (name for name in lines[-1] if name != "step"):
        table.append([f"`{name}`", *("none" if line.get(name) is None else f"{line[name]:.4f}" for line in lines)])
    return ["## Evaluation", f"On {' and '.join(sources)}.", "\n".join(f"| {' | '.join(row)} |" for row in table)]


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _sources(source: str) -> str:
    return ", ".join(_span(name) for name in source.split(",") if name)


def _yaml(content: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(content), allow_unicode=True, sort_keys=False, width=120).strip()


def _ticks(content: str, least: int) -> str:
    """More backticks than the content has in a row, so that it cannot end its own quotation."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])


def _span(content: str) -> str:
    content = printable(content).replace("\n", "\\n")
    ticks, space = _ticks(content, 1), " " * ("`" in content)
    return f"{ticks}{space}{content}{space}{ticks}"


def _fence(language: str, content: str) -> str:
    ticks = _ticks(content, 3)
    return f"{ticks}{language}\n{content}\n{ticks}"
