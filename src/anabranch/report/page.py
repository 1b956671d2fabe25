"""Fills a template and writes it as one file that needs no other, and that a browser lets fetch nothing."""

import base64
import hashlib
from datetime import UTC, datetime
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from anabranch.errors import AnabranchError
from anabranch.report.typeset import typeset, visible
from anabranch.storage import files


@cache
def templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("anabranch.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: visible(value) if type(value) is str else value,
    )
    environment.filters["typeset"] = typeset
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def check_page(out: Path) -> None:
    if out.suffix.lower() not in (".html", ".htm"):
        raise AnabranchError(f"{out} would hold a web page. Give it the suffix .html.")
    files.check_writable(out)


def write_page(out: Path, template: str, **values: Any) -> Path:
    own = resources.files("anabranch.report") / "templates"
    sources = [resources.files("plotly") / "package_data" / "plotly.min.js", own / "charts.js", own / "browser.js"]
    scripts = [Markup(source.read_text("utf-8")) for source in sources]
    # The page's policy names its scripts by digest, so that no other could run even if it got in.
    digests = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    written = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
    page = templates().get_template(template).render(scripts=scripts, digests=digests, written=written, **values)
    with files.atomic(out) as draft:
        draft.write_bytes(page.encode())
    return out
