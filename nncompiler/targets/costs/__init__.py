"""The coefficients of the cost model. Each table beside this file was fitted on one kind of device."""

import tomllib
from collections.abc import Mapping
from math import inf
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ...ir import require

DEFAULT = "hopper"
TABLES = {path.stem: tomllib.loads(path.read_text(encoding="utf-8")) for path in Path(__file__).parent.glob("*.toml")}


class Coefficients(SimpleNamespace):
    if TYPE_CHECKING:

        def __getattribute__(self, name: str) -> float: ...


def read_costs(costs: str | Mapping[str, Any]) -> dict[str, Coefficients]:
    """By section. `costs` is the name of a table, or holds changes to the default one."""
    name, changes = (costs, {}) if isinstance(costs, str) else (DEFAULT, costs)
    require(name in TABLES, f"costs must be an object, or one of {sorted(TABLES)}")
    for section, values in changes.items():
        require(section in TABLES[name] and isinstance(values, dict), f"costs has no section {section!r} of that form")
        for key, value in values.items():
            require(key in TABLES[name][section], f"costs has no coefficient {section}.{key}")
            require(type(value) in (int, float) and 0 < value < inf, f"{section}.{key} is out of range: {value!r}")
    return {section: Coefficients(**values | changes.get(section, {})) for section, values in TABLES[name].items()}
