"""gpufsa tune"""

from typing import Annotated

from typer import Option

import gpufsa
from gpufsa.cli import options, terminal
from gpufsa.reports.text import milliseconds


def tune(
    model: options.Model,
    inputs: options.Inputs = None,
    runs: options.Runs = 5,
    candidates: Annotated[int, Option(min=1, metavar="N", help="How many schedules to try per kernel.")] = 8,
    shape: options.Shape = None,
    device: options.Device = None,
    precision: options.Precision = "fp32",
    json: options.Json = False,
) -> None:
    """Find this device's fastest schedules for a model, and keep them for later runs."""
    path, feeds = options.model_and_feeds(model, inputs, shape)
    with terminal.progress_bar() as progress:
        report = gpufsa.tune(
            path, feeds, device, precision, runs=runs, candidates=candidates, progress=progress
        )
    terminal.finish(report, json, _show)


def _show(report: "gpufsa.Tuned") -> None:
    terminal.say(f"{report.model} on {report.device}, {report.precision}")
    rows = [(w.work, str(w.candidates), w.default_ms, w.tuned_ms) for w in report.winners]
    rows.append(("all", "", sum(row[2] for row in rows), sum(row[3] for row in rows)))
    terminal.table(
        ["work", ">tried", ">default", ">tuned"],
        ([work, tried, *map(milliseconds, times)] for work, tried, *times in rows),
    )
    for cause in report.rejected:
        terminal.warn(f"Left out: {cause}.")
    terminal.say(f"Stored in {report.file}")
