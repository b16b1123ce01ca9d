"""`wholebatch doctor` and `wholebatch compare`: flags in, reports and an exit code out."""

import argparse
import difflib
import functools
import json
import os
import re
import shlex
from pathlib import Path
from typing import Any, NoReturn

from wholebatch._errors import InputError
from wholebatch._redact import redact, redact_command


def doctor(argv: list[str]) -> int:
    parser = _Parser(
        "doctor",
        "-- COMMAND ...",
        "Watch the first optimizer steps of an unmodified PyTorch script, stop it, and say why it is slow or wrong.",
        "0 for no finding, 1 for a finding",
    )
    parser.add_argument("--steps", type=int, default=8, metavar="N", help="steps to time after warm-up (default: 8)")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="e.g. torchrun train.py")
    flags = parser.read(argv)
    command = flags.command[1:] if flags.command[:1] == ["--"] else flags.command
    if not command:
        parser.error("name the command to watch, as in: wholebatch doctor -- python train.py")
    if flags.steps < 1:
        parser.error("--steps must be at least 1")

    from wholebatch.diagnose.doctor import diagnose
    from wholebatch.diagnose.terminal import print_diagnosis

    diagnosis = diagnose(command, steps=flags.steps, timeout=flags.timeout)
    print_diagnosis(diagnosis)
    _save(flags, "doctor.html", diagnosis)
    return diagnosis.exit_code


def compare(argv: list[str]) -> int:
    parser = _Parser(
        "compare",
        '"COMMAND A" "COMMAND B"',
        "Run two layouts of one script up to the first optimizer step, and compare their gradients before clipping.",
        "0 for equal gradients, 1 for a difference",
    )
    parser.add_argument("--no-dropout", action="store_true", help="run both commands with every dropout rate at 0")
    parser.add_argument("a", metavar='"COMMAND A"', help="the reference, in quotes")
    parser.add_argument("b", metavar='"COMMAND B"', help="the layout to check, in quotes")
    flags = parser.read(argv)
    commands = []
    for name, line in zip("AB", (flags.a, flags.b), strict=True):
        try:
            words = shlex.split(line)
        except ValueError as error:
            parser.error(f"command {name} cannot be split into words: {error}")
        if not words:
            parser.error(f"command {name} is empty")
        commands.append(["sh", "-c", line] if {"&&", "||", "|", ";", "&"} & set(words) else words)

    from wholebatch.diagnose import comparison
    from wholebatch.diagnose.snapshots import Snapshot, snapshot
    from wholebatch.diagnose.terminal import print_comparison

    run = functools.partial(snapshot, no_dropout=flags.no_dropout, timeout=flags.timeout)
    first = run(commands[0])
    result = comparison.compare(first, Snapshot(redact_command(flags.b), []) if first.failure else run(commands[1]))
    print_comparison(result)
    _save(flags, "compare.html", result)
    return result.exit_code


class _Parser(argparse.ArgumentParser):
    def __init__(self, name: str, arguments: str, description: str, codes: str) -> None:
        epilog = f"Exit code: {codes}, 2 if a command failed or reached no optimizer step."
        usage = f"%(prog)s [options] {arguments}"
        super().__init__(f"wholebatch {name}", usage, description, epilog, allow_abbrev=False)
        self.add_argument("--json", type=Path, metavar="FILE", help="also write the report as JSON")
        self.add_argument("--html", type=Path, metavar="FILE", help="also write it as a self-contained page")
        self.add_argument("--timeout", type=float, default=1800, metavar="SECONDS", help="per command (default: 1800)")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def read(self, argv: list[str]) -> argparse.Namespace:
        flags, unknown = self.parse_known_args(argv)
        if unknown:
            known = re.findall(r"--[\w-]+", self.format_help())
            close = difflib.get_close_matches(unknown[0].partition("=")[0], known, n=1)
            problem = f"Unrecognized arguments: {' '.join(unknown)}."
            raise InputError(f"{problem} Did you mean {close[0]}?" if close else f"{problem} See `{self.prog} --help`.")
        if not flags.timeout > 0:
            self.error("--timeout must be above 0")
        # Better to learn this now than after a model has loaded.
        for flag, path in (("--json", flags.json), ("--html", flags.html)):
            if path is not None:
                nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
                if nearest.is_dir() == (nearest == path) or not os.access(nearest, os.W_OK):
                    self.error(f"{flag} needs a file that can be written, which {path} is not")
        return flags


def _save(flags: argparse.Namespace, template: str, report: Any) -> None:
    from wholebatch.diagnose.pages import environment

    def write(path: Path, text: str) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8", errors="replace")
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from None

    if flags.json:
        write(flags.json, json.dumps(_redacted(report.as_json()), indent=2) + "\n")
    if flags.html:
        write(flags.html, environment().get_template(template).render(report=report))


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redacted(item) for item in value]
    return redact(value) if isinstance(value, str) else value
