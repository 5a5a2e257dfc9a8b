"""Puts a report's data, its script and the plotting library into one file."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from string import Template

from plotly.offline import get_plotlyjs

from ...core.disk import replace_file
from ...core.errors import UserError
from .contents import contents, open_runs

_MARK = b'<meta name="generator" content="rl report">'


def write_report(
    runs: Sequence[Path], out: Path, by: Sequence[str] = (), *, trust_code: bool = False
) -> None:
    _check_destination(out)
    data: dict[str, object] = {**contents(runs), "breakdowns": []}
    if by:  # Only these need `datasets`, which is slow to import.
        from .breakdown import breakdowns

        data["breakdowns"] = breakdowns(open_runs(runs), by, trust_code=trust_code)
    page = _page(data)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        replace_file(out, page)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}.") from None


def _check_destination(out: Path) -> None:
    if out.is_file():
        with out.open("rb") as file:
            head = file.read(512)
        if head and _MARK not in head:
            raise UserError(f"{out} exists and is not a report. Give --out another name.")
    elif out.exists():
        raise UserError(f"{out} is not a file. Give --out a name such as report.html.")


def _page(data: object) -> str:
    scripts = {"plotly": get_plotlyjs(), "script": _asset("report.js")}
    return Template(_asset("report.html")).substitute(
        scripts,
        # The browser then runs these two scripts and no other, whatever a completion holds.
        hashes=" ".join(f"'sha256-{_digest(script)}'" for script in scripts.values()),
        style=_asset("report.css"),
        # With no "<" in it, no text can end the element that holds it.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


def _digest(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
