"""Write the tables of docs/performance.md from the benchmarks' JSON in benchmarks/figures.

python -m benchmarks.page
"""

import json
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.results import by_case, peer_ms, ratios, ratios_of

FIGURES = Path(__file__).parent / "figures"
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
PRECISIONS = ("fp32", "tf32", "fp16")
_MARKED = re.compile(r"(<!-- (\w+) from ([\w.-]+) -->\n).*?(<!-- end -->)", re.S)


def _table(head: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [head, ["---", *["---:"] * (len(head) - 1)], *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def _ms(case: dict[str, Any], *contenders: str) -> str:
    return " / ".join(f"{case[name]['ms']:.2f}" for name in contenders if name in case)


def precisions(rows: list[Any]) -> str:
    cases = by_case(rows)

    def both(case: dict[str, Any]) -> str:
        return f"{_ms(case, 'gpufsa')} / {peer_ms(case):.2f}"

    models = dict.fromkeys(key[1:] for key in ratios(cases))
    body = [[*key, *(both(cases[p, *key]) for p in PRECISIONS)] for key in models]
    for held_out, whose in ((False, "the ratios"), (True, "those held out")):
        groups = [ratios_of(cases, precision, held_out) for precision in PRECISIONS]
        means = (f"**{statistics.geometric_mean(group):.2f}**" for group in groups)
        body.append([f"**geometric mean of {whose}**", "", *means])
        body.append(["worst of them", "", *(f"{max(group):.2f}" for group in groups)])
    return _table(["model", "batch", *PRECISIONS], body)


def _memory(case: dict[str, Any]) -> list[str]:
    adds = f"{case['provider']['adds_ms']:.2f}" if "provider" in case else ""
    return [adds, f"{case['gpufsa']['weights_mb']:.0f}", f"{case['gpufsa']['scratch_mb']:.1f}"]


_MEMORY = ["the provider adds", "weights, MB", "intermediates, MB"]


def transfers(rows: list[Any]) -> str:
    cases = {key[1:]: case for key, case in by_case(rows).items() if "numpy" in case}
    body = (
        [*key, *(_ms(c, n) for n in ("gpufsa", "numpy", "pinned")), *_memory(c)] for key, c in cases.items()
    )
    return _table(["model", "batch", "on the device", "ordinary arrays", "pinned arrays", *_MEMORY], body)


def cpu(rows: list[Any]) -> str:
    cases = by_case(rows)
    body = (
        [
            key[1],
            _ms(cases[key], "gpufsa"),
            _ms(cases[key], "onnxruntime"),
            f"{ratio:.2f}",
            *_memory(cases[key]),
        ]
        for key, ratio in ratios(cases).items()
    )
    return _table(["model", "gpufsa", "onnxruntime", "ratio", *_MEMORY], body)


def starts(rows: list[Any]) -> str:
    head = ["model", "cold, s", "warm, s", "onnxruntime, s", "warm, MB", "onnxruntime, MB"]
    body = (
        [
            row["model"],
            *(f"{row[start]['s']:.2f}" for start in ("cold", "warm", "onnxruntime")),
            *(f"{row[start]['mb']:.0f}" for start in ("warm", "onnxruntime")),
        ]
        for row in rows
    )
    return _table(head, body)


def tokens(rows: list[Any]) -> str:
    head = ["weights", "runs in", "tokens before", "a token", "ratio", "share of bandwidth", "the prompt"]
    body = (
        [
            row["weights"],
            ", ".join(filter(None, (row["contender"], row.get("form")))),
            f"{row['context']:,}",
            *(f"{row[key]:.2f}" for key in ("token_ms", "ratio")),
            f"{row['bandwidth_share']:.0%}",
            f"{row['prompt_ms']:.1f}",
        ]
        for row in rows
    )
    return _table(head, body)


def layers(rows: list[Any]) -> str:
    times = ((row["layer"], row["gpufsa"], row["onnxruntime"]) for row in rows)
    body = ([name, f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}"] for name, ours, theirs in times)
    return _table(["layer", "gpufsa", "onnxruntime", "ratio"], body)


def tuning(rows: list[Any]) -> str:
    best = min(row["tuned_ms"] for row in rows)
    times = ((row["start"], row["default_ms"], row["tuned_ms"], row["tried"]) for row in rows)
    body = ([start, f"{old:.3f}", f"{new:.3f}", f"{new / best:.2f}", n] for start, old, new, n in times)
    return _table(["profile", "default", "tuned", "over the best", "schedules tried"], body)


TABLES: dict[str, Callable[[list[Any]], str]] = {
    table.__name__: table for table in (precisions, transfers, cpu, starts, tokens, layers, tuning)
}


def rewritten(text: str) -> str:
    """A page with a new table between each <!-- TABLE from FILE --> and its <!-- end -->."""

    def table(match: re.Match[str]) -> str:
        rows = json.loads((FIGURES / match[3]).read_bytes())["rows"]
        return f"{match[1]}{TABLES[match[2]](rows)}{match[4]}"

    return _MARKED.sub(table, text)


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text("utf-8")), "utf-8")
