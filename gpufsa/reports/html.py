"""A report as one web page that loads nothing else."""

from __future__ import annotations

import math
from typing import Any

import jinja2
from markupsafe import Markup

from gpufsa.reports import summaries, text
from gpufsa.reports.compare import Comparison
from gpufsa.reports.profile import Profile
from gpufsa.reports.report import JSON_VERSION
from gpufsa.reports.support import SupportReport


def _shown(value: Any) -> Any:
    return value if isinstance(value, Markup) else text.printable(value)


def _decades(report: Comparison) -> range:
    """The powers of ten that a logarithmic axis needs for the errors and the tolerance."""
    errors = [report.tolerance, *(e for layer in report.layers for e in (layer.own, layer.total))]
    powers = [math.log10(e) for e in errors if 0 < e < math.inf] or [0]
    top = math.floor(max(powers)) + 1
    return range(max(math.floor(min(powers)), top - 12), top + 1)


def _height(error: float, decades: range) -> float:
    """Where an error lies on that axis, from 0 to 1. Zero is at the bottom and infinity at the top."""
    return min(max((math.log10(error) - decades[0]) / (len(decades) - 1), 0), 1) if error else 0


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("gpufsa.reports"),
    autoescape=True,
    finalize=_shown,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(
    summaries=summaries, text=text, decades=_decades, height=_height, version=JSON_VERSION
)


def to_html(report: SupportReport | Comparison | Profile) -> str:
    return _templates.get_template(f"{report.format}.html").render(report=report)
