import base64
import io
import os
import random
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from wholebatch.diagnose.comparison import Comparison, Difference
from wholebatch.diagnose.doctor import Diagnosis
from wholebatch.diagnose.measures import Phases, RankProfile
from wholebatch.diagnose.pages import environment, fragment
from wholebatch.diagnose.snapshots import Check
from wholebatch.diagnose.summary import summarise
from wholebatch.diagnose.terminal import print_comparison, print_diagnosis
from wholebatch.diagnose.trace import Segment, StepTrace

TEXT = "<img src=x> [bold]x[/red] :smile: \x1b[2J"
SUMMARY = summarise([RankProfile(0, Phases(data=0.75, forward=0.25), 1, 8, input_site=TEXT)])
STEP = StepTrace([Segment("prefetch", 5, 5.75, 0), Segment("forward", 5.75, 6, 0)])
DIAGNOSIS = Diagnosis(TEXT, SUMMARY, {0: [STEP]}, (TEXT,), None)
COMPARISON = Comparison(
    (TEXT, "b"),
    "different",
    f"`{TEXT}`",
    layouts=("a", "b"),
    checks={"rows": Check(None, TEXT)},
    parameters=(Difference(TEXT, None, 1, 1), Difference("weight", 2, 1, 0)),
)
PAGES = {"doctor.html": DIAGNOSIS, "compare.html": COMPARISON}


def page(name):
    return environment().get_template(name).render(report=PAGES[name])


@pytest.mark.parametrize(
    "render", [lambda: page("doctor.html"), lambda: page("compare.html"), lambda: fragment(SUMMARY)]
)
def test_text_stays_text_in_pages(render):
    assert "&lt;img src=x&gt;" in render()
    assert "<img" not in render()


@pytest.mark.parametrize(("show", "report"), [(print_diagnosis, DIAGNOSIS), (print_comparison, COMPARISON)])
def test_text_stays_text_in_the_terminal(capsys, show, report):
    show(report)
    output = capsys.readouterr().out
    assert r"<img src=x> [bold]x[/red] :smile: \x1b[2J" in output
    assert "\x1b[2J" not in output


@pytest.mark.parametrize("template", ["{{ text }}", "{{ text | code }}", "{{ [text] }}", "{{ path }} KEY=***"])
def test_no_value_brings_a_secret_or_a_folder_into_a_page(template):
    shown = environment().from_string(template).render(text="/home/me/a.py KEY=abc", path=Path("me too/a.py"))
    assert "a.py KEY=***" in shown and "me" not in shown


def test_an_image_stays_whole():
    image = base64.b64encode(b"\xff\xd8\xff" + random.Random(0).randbytes(5000)).decode()
    assert environment().from_string("{{ image }}").render(image=image) == image


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_the_terminal_may_lack_a_character(monkeypatch, encoding):
    monkeypatch.setattr("sys.stdout", stdout := io.TextIOWrapper(io.BytesIO(), encoding))
    print_diagnosis(replace(DIAGNOSIS, notes=("a 字 b",)))
    print_comparison(replace(COMPARISON, verdict="a 字 b"))
    assert stdout.buffer.getvalue().count(b"a ? b") == 2


def test_the_timeline_places_each_phase():
    spans = re.findall(r"left: ([\d.]+)%; width: ([\d.]+)%; background: var\(--(\w+)\)", page("doctor.html"))
    assert spans == [("0.0", "75.0", "data"), ("75.0", "25.0", "forward")]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
@pytest.mark.parametrize("name", PAGES)
def test_a_browser_shows_the_page_without_complaint(tmp_path, name):
    """The page's policy forbids every request, and the browser logs each one that it blocks to the console."""
    (tmp_path / name).write_text(page(name))
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync enable-logging=stderr dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    result = subprocess.run([*command, (tmp_path / name).as_uri()], capture_output=True, text=True, timeout=120)
    assert "default-src 'none'" in result.stdout and "<h1>wholebatch" in result.stdout
    assert "CONSOLE" not in result.stderr
