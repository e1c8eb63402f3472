"""The benchmark's rows as a Markdown table and a chart."""

import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks.timing import TOLERANCES

Cases = dict[tuple[str, str, int], dict[str, Any]]
OURS = ("gpufsa", "numpy", "pinned", "provider", "tuned")
# One rounding that falls the other way moves a quantised value by a whole step.
QUANTISED_TOLERANCE = 4e-2


def by_case(rows: list[Any]) -> Cases:
    """Each contender's fastest row, for each precision, model and batch."""
    cases: Cases = defaultdict(dict)
    for row in sorted((r for r in rows if "ms" in r), key=lambda r: -r["ms"]):
        cases[row["precision"], row["model"], row["batch"]][row["contender"]] = row
    return dict(sorted(cases.items(), key=lambda item: (list(TOLERANCES).index(item[0][0]), item[0])))


def problems(rows: list[Any]) -> list[str]:
    found = [f"{row['failed']} failed" for row in rows if "failed" in row]
    for row in (row for row in rows if row.get("contender") in OURS):
        limit = QUANTISED_TOLERANCE if row["model"].endswith("-qdq") else TOLERANCES[row["precision"]]
        if not row["error"] <= limit:
            found.append(f"{row['model']} {row['precision']} {row['contender']} is off by {row['error']:.1e}")
    return found


def ratios(cases: Cases, peer: str) -> dict[tuple[str, str, int], float]:
    return {key: c["gpufsa"]["ms"] / c[peer]["ms"] for key, c in cases.items() if {"gpufsa", peer} <= set(c)}


def table(cases: Cases, peer: str, headline: tuple[str, ...]) -> str:
    others = sorted({name for case in cases.values() for name in case} - {"gpufsa", peer})
    over = ratios(cases, peer)
    head = [
        "precision",
        "model",
        "batch",
        "gpufsa",
        peer,
        "ratio",
        *others,
        "provider adds",
        "error",
        "weights MB",
        "scratch MB",
    ]
    lines = [head, ["---"] * 2 + ["---:"] * (len(head) - 2)]
    for key, case in cases.items():
        ms = [f"{case[name]['ms']:.2f}" if name in case else "" for name in ("gpufsa", peer, *others)]
        ms.append(f"{case['provider']['adds_ms']:+.2f}" if "provider" in case else "")
        own = case.get("gpufsa")
        facts = [f"{own['error']:.0e}", f"{own['weights_mb']:.0f}", f"{own['scratch_mb']:.1f}"] if own else []
        lines.append([*map(str, key), *ms[:2], f"{over[key]:.2f}" if key in over else "", *ms[2:], *facts])
    text = [f"| {' | '.join(line)} |" for line in lines]
    for precision in TOLERANCES:
        if values := [r for key, r in over.items() if key[0] == precision and key[1] in headline]:
            mean = statistics.geometric_mean(values)
            text.append(f"\n{precision}: geometric mean {mean:.2f}, worst {max(values):.2f}")
    return "\n".join(text)


def chart(cases: Cases, peer: str, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    over = ratios(cases, peer)
    precisions = list(dict.fromkeys(key[0] for key in over))
    figure = Figure(figsize=(3 + 2.4 * len(precisions), 3.8), layout="constrained")
    panels = figure.subplots(1, len(precisions), sharey=True, squeeze=False)[0]
    for axes, precision in zip(panels, precisions, strict=True):
        bars = {f"{name}, batch {n}": r for (p, name, n), r in reversed(over.items()) if p == precision}
        axes.bar_label(axes.barh(list(bars), list(bars.values()), color="#3b6ea5"), fmt="%.2f", padding=2)
        axes.axvline(1, color="grey", linewidth=1, zorder=0)
        axes.set(title=precision, xlim=(0, 1.2 * max(over.values())))
    figure.suptitle(f"gpufsa's time over {peer}'s on {title} (lower is better)")
    figure.savefig(path, dpi=100)
