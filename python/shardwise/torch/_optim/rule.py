"""What the update rules have in common."""

from typing import Any


def group_settings(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A function among them is the program's, and is neither saved nor loaded."""
    members = ("params", "param_names")
    return [{k: v for k, v in g.items() if k not in members and not callable(v)} for g in groups]
