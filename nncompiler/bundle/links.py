"""Reading a plan's launches with its chains taken apart."""

from collections.abc import Mapping
from typing import Any


def unchained(plan: Mapping[str, Any]) -> dict[str, Any]:
    """A plan of a manifest, with each chain replaced by the launches that it stands for."""
    launches = [launch for launch in plan["launches"] if not launch["kernel"].endswith("_chain_reset")]
    return {**plan, "launches": [link for launch in launches for link in launch.get("links", [launch])]}
