"""What all reports share."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Callable
from typing import Any, ClassVar

# Raised when a field of any report is removed or changes its meaning, not when one is added.
JSON_VERSION = 1
# Told the work now in hand, how many steps are done, and how many there are in all.
Progress = Callable[[str, int, int], None]


def silent(work: str, done: int, total: int) -> None:
    """The progress of a caller who does not ask for it."""


class Report:
    """Base of dataclasses whose fields are their JSON. Fields with repr=False are left out."""

    format: ClassVar[str]

    def to_json(self) -> str:
        """Strict JSON, in which a number that is not finite is null."""
        head = {"format": f"gpufsa.{self.format}", "version": JSON_VERSION}
        return json.dumps(head | plain(self), indent=1, allow_nan=False)


def plain(item: Any) -> Any:
    if dataclasses.is_dataclass(item):
        return {f.name: plain(getattr(item, f.name)) for f in dataclasses.fields(item) if f.repr}
    if isinstance(item, dict):
        return {key: plain(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [plain(value) for value in item]
    return None if isinstance(item, float) and not math.isfinite(item) else item
