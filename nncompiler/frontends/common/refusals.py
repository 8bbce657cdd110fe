"""The refusals that every format words alike."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches

from ...ir import CompileError, require

_NAMES_SHOWN = 5


def require_known_outputs(wanted: Iterable[str], known: Collection[str]) -> None:
    for name in wanted:
        if name not in known:
            matches = " or ".join(map(repr, get_close_matches(name, list(known))))
            raise CompileError(f"there is no tensor named {name!r} to output{matches and f'; did you mean {matches}?'}")


def refuse_unsupported(what: str, users: Mapping[str, Sequence[str]]) -> None:
    """`users` has the names of the layers of each kind that is not supported, if there are any."""
    lines = []
    for kind, names in sorted(users.items()):
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        lines.append(f"  {kind}: {', '.join(map(repr, names[:_NAMES_SHOWN]))}{more}\n")
    require(not lines, f"these {what} are not supported:\n{''.join(lines)}--outputs can cut the graph before them")
