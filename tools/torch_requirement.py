"""Makes a wheel require the release of torch that it is built against."""

import importlib.metadata
from collections.abc import Mapping
from typing import Any

OLDEST_TORCH = "2.11"


class Provider:
    """For scikit-build-core's dynamic metadata."""

    is_source = False

    def build_state(self, state: str) -> None:
        self.is_source = state == "sdist"

    def dynamic_metadata(
        self, settings: Mapping[str, Any], project: Mapping[str, Any]
    ) -> dict[str, Any]:
        if self.is_source:
            return {"dependencies": [f"torch>={OLDEST_TORCH}"]}
        major, minor, *_ = importlib.metadata.version("torch").split(".")
        return {"dependencies": [f"torch=={major}.{minor}.*"]}

    def dynamic_wheel(self, settings: Mapping[str, Any]) -> dict[str, bool]:
        return {"dependencies": True}
