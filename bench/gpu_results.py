"""The GPU benchmark's results file: a JSON object with one entry for each part."""

import json
from pathlib import Path
from typing import Any

Record = dict[str, Any]

# The values of a way's "outcome". A way without one is still running, or was cut off.
MEASURED, FAILED, OUT_OF_MEMORY, MISSING = "measured", "failed", "out of memory", "not installed"
TESTS = "tests"


class Results:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.parts: dict[str, Record] = json.loads(path.read_text()) if path.exists() else {}

    def save(self) -> None:
        """Replaces the file atomically, so that a run that is cut off keeps its results so far."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        draft = self._path.with_name(self._path.name + ".draft")
        draft.write_text(json.dumps(self.parts, indent=1) + "\n")
        draft.replace(self._path)


def has_failed(part: Record) -> bool:
    rows = part.get("ways", {}).values()
    return "error" in part or any(row.get("outcome") == FAILED for row in rows)
