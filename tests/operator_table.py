"""Writes docs/operators.md from the definitions: python -m tests.operator_table"""

import textwrap
from pathlib import Path

import onnx

from gpufsa.core.graph import Layer
from gpufsa.layer_support import lowering, onnx_graphs, registry

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
# What follows this heading comes from the onnx package's schemas, and so depends on its version.
SCHEMA_HEADING = "## Operators without a definition"
FAMILIES = {"floats": registry.FLOATS, "integers": registry.INTEGERS, "bool": registry.BOOLS}
INTRODUCTION = """\
# Operators

`make operators` generates this page from the definitions in `gpufsa/layer_support/operators/`.
[Conformance](conformance.md) has the test results, and the choices made where implementations differ.

- **From** is the first opset that a row serves. It lasts until the operator's next row.
- **Types** are those of the first input. Floats are float16, bfloat16, float32, the 8-, 6- and 4-bit
  floats, and float64 where the device has it. Integers are signed and unsigned, of 2 to 64 bits. Any is
  floats, integers and bool.
- **Attributes** that are not listed are refused.
- **Host inputs** decide shapes, so the plan reads them. Older opsets give some of them as attributes.
"""


def types_text(types):
    names, rest = [], set(types)
    for name, family in {"any": registry.ANY, **FAMILIES}.items():
        if family <= rest:
            names.append(name)
            rest -= family
    return ", ".join(names + sorted(map(str, rest)))


def row(definition):
    keywords = {p.name for p in definition.parameters.values() if p.kind is p.KEYWORD_ONLY}
    attributes = sorted(name for name in definition.attributes if name in keywords)
    host = [name for name in definition.attributes if name not in keywords]
    cells = (
        definition.name,
        definition.since,
        types_text(definition.types),
        *map(", ".join, (attributes, host)),
    )
    return f"| {' | '.join(map(str, cells))} |"


def built_in():
    """The package's own definitions by domain, without those that tests register."""
    domains = {}
    for (domain, _), versions in sorted(registry.DEFINITIONS.items()):
        for definition in reversed(versions):
            if definition.function.__module__.startswith(lowering.operators.__name__):
                domains.setdefault(domain, []).append(definition)
    return domains


def onnx_release():
    return "onnx " + ".".join(onnx.__version__.split(".")[:2])


def page():
    lines, domains = [INTRODUCTION], built_in()
    for domain, definitions in domains.items():
        lines += [
            f"## {domain or 'Default domain'}\n",
            "| Operator | From | Types | Attributes | Host inputs |",
        ]
        lines += ["| --- | --- | --- | --- | --- |", *map(row, definitions), ""]
    defined = {definition.name for definition in domains[""]}
    others = sorted({s.name for s in onnx.defs.get_all_schemas_with_history() if not s.domain} - defined)
    expanded = [name for name in others if onnx_graphs.has_body(Layer(name))]
    paragraphs = (
        f"In {onnx_release()} these have a function body, which runs in their place: {', '.join(expanded)}.",
        f"These are refused, or run on the fallback: {', '.join(n for n in others if n not in expanded)}.",
    )
    return "\n".join([*lines, SCHEMA_HEADING, *("\n" + textwrap.fill(text, 120) for text in paragraphs), ""])


if __name__ == "__main__":
    PAGE.write_text(page())
