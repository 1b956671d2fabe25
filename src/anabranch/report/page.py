"""Fills a template and writes it as a page that needs no other file, and whose policy forbids it to fetch any."""

import base64
import hashlib
from datetime import UTC, datetime
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape
from markupsafe import Markup

from anabranch.core.wording import counted
from anabranch.evaluation.scores import with_average
from anabranch.report import tables
from anabranch.report.typeset import typeset, visible
from anabranch.storage import files
from anabranch.storage.outputs import check_page

_SCRIPTS = ("charts.js", "search.js", "browser.js")


@cache
def templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("anabranch.report"),
        autoescape=select_autoescape(),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: visible(value) if type(value) is str else value,
    )
    environment.filters["typeset"] = typeset
    helpers = (counted, tables.estimate, tables.number, tables.percent, tables.reward, with_average)
    environment.globals |= {helper.__name__: helper for helper in helpers}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def write_page(out: Path, template: str, **values: Any) -> Path:
    check_page(out)
    own = resources.files("anabranch.report") / "templates"
    sources = [resources.files("plotly") / "package_data" / "plotly.min.js", *(own / name for name in _SCRIPTS)]
    scripts = [Markup(source.read_text("utf-8")) for source in sources]
    # The page's policy names its scripts by digest, so that no other could run even if it got in.
    digests = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    written = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
    page = templates().get_template(template).render(scripts=scripts, digests=digests, written=written, **values)
    with files.atomic(out) as temporary:
        temporary.write_bytes(page.encode())
    return out
