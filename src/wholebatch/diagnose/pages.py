"""Self-contained HTML pages. Everything is escaped, and the base page forbids scripts and network requests."""

import re

from jinja2 import BaseLoader, ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from wholebatch.diagnose import units
from wholebatch.diagnose.measures import PHASES
from wholebatch.diagnose.summary import Summary


def environment(*loaders: BaseLoader) -> Environment:
    """Templates from `loaders`, which may extend `base.html` and fill its blocks `title`, `style` and `body`."""
    env = Environment(
        loader=ChoiceLoader([*loaders, PackageLoader("wholebatch.diagnose")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    env.filters.update(duration=units.duration, size=units.size, number=units.number, percent=units.percent, code=_code)
    env.globals["PHASES"] = PHASES
    return env


def fragment(summary: Summary) -> Markup:
    """The findings and the breakdown, as two sections for a page that extends `base.html`."""
    return Markup(environment().get_template("summary.html").render(summary=summary))


def _code(text: str) -> Markup:
    """Escaped text, with `backticks` set as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))
