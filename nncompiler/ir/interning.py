"""Values of which equal ones are the same object."""

from collections.abc import Hashable
from typing import Any
from weakref import WeakValueDictionary

_interned: "WeakValueDictionary[Hashable, Any]" = WeakValueDictionary()


class Interning(type):
    def __call__(cls, *fields: Hashable) -> Any:
        key = (cls, *fields)
        found = _interned.get(key)
        if found is None:
            found = _interned[key] = super().__call__(*fields)
        return found
