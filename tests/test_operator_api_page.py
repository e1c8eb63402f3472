"""The manual's examples of the operator API run, and their assertions hold."""

import re
from pathlib import Path


def test_examples(own_operators):
    page = Path(__file__).parents[1] / "docs" / "operator-api.md"
    examples = re.findall(
        r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )
    assert examples and all("assert " in example for example in examples)
    exec(compile("\n".join(examples), page.name, "exec"), {})
