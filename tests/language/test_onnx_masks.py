"""The proof that a mask is a band, against the mask's values at every length."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from nncompiler.frontends.onnx.decoders.masks import UNMASKED, Masks
from nncompiler.ir import TensorType, build
from nncompiler.ir.build import cast, elementwise, where
from nncompiler.ir.interpreter import interpret
from nncompiler.ir.nn import indexing
from nncompiler.ir.sizes import dimension
from nncompiler.ir.types import FLOAT32, INT8, INT64

TOKENS, PAST = range(1, 7), range(9)
LOWEST = np.finfo(FLOAT32).min


def penalty(is_seen, size=LOWEST):
    return where(is_seen, build.constant(0, FLOAT32), size)


def compare(function):
    return lambda a, b: elementwise(function, a, b)


lt, le, both, either = map(compare, ("lt", "le", "and", "or"))


def causal(at):
    return le(at.key, at.query)


def joined(at):
    """Zeros for the past, beside a triangle."""
    zeros = build.broadcast(build.constant(0, FLOAT32), (at.tokens, at.past))
    return build.concat([zeros, penalty(le(indexing.diagonals((at.tokens, at.tokens)), 0))], 1)


def multiplied(at):
    """A triangle that ignores the past, times one that does not."""
    return penalty(le(at.key, at.query - at.past)) * cast(lt(at.query, at.key), FLOAT32)


def assigned(at, shift=0):
    """mask[rows, columns] = other"""
    shape = at.tokens, at.total
    places = (build.unsqueeze(build.broadcast(x, shape), [2]) for x in (at.query - at.past, at.key + shift))
    blank = build.broadcast(build.constant(0, FLOAT32), shape)
    return indexing.scatter_slices(blank, build.concat(list(places), 2), penalty(causal(at)))


def stored(at, table):
    rows = build.narrow(build.constant(table), 0, at.past, at.tokens)
    return penalty(build.narrow(rows, 1, 0, at.total), -1e4)


# Each with its window, or with None if it is no band.
MASKS = {
    "causal": (lambda at: penalty(causal(at), -np.inf), 0),
    "window": (lambda at: penalty(both(causal(at), lt(at.query - 4, at.key))), 4),
    "window of one": (lambda at: penalty(both(causal(at), le(at.query, at.key))), 1),
    "window that only the longest sequence fills": (
        lambda at: penalty(both(causal(at), lt(at.query - 13, at.key))),
        13,
    ),
    "window beyond every sequence": (lambda at: penalty(both(causal(at), lt(at.query - 14, at.key))), 0),
    "joined": (joined, 0),
    "multiplied": (multiplied, 0),
    "assigned": (assigned, 0),
    "stored": (lambda at: stored(at, np.tri(16, dtype=bool)), 0),
    "nothing hidden": (lambda at: penalty(le(0, at.key)), UNMASKED),
    "one key ahead": (lambda at: penalty(le(at.key, at.query + 1)), None),
    "not its own key": (lambda at: penalty(lt(at.key, at.query)), None),
    "past ignored": (lambda at: penalty(le(at.key, at.query - at.past)), None),
    "weak penalty": (lambda at: penalty(causal(at), -10), None),
    "prefix": (lambda at: penalty(either(causal(at), lt(at.key, 3))), None),
    "window and first key": (
        lambda at: penalty(both(causal(at), either(lt(at.query - 4, at.key), lt(at.key, 1)))),
        None,
    ),
    "only the longest sequence differs": (lambda at: penalty(both(causal(at), lt(at.key, 13))), None),
    "chunks": (lambda at: penalty(both(causal(at), le(at.query / 4, at.key / 4))), None),
    "wraps around": (lambda at: penalty(le(cast(at.key * 16, INT8), cast(at.query * 16, INT8))), None),
    "infinity times zero": (lambda at: cast(lt(at.query, at.key), FLOAT32) * -np.inf, None),
    "assigned elsewhere": (lambda at: assigned(at, 1), None),
    "stored with a hole": (lambda at: stored(at, np.tri(16, dtype=bool) ^ np.eye(16, k=-9, dtype=bool)), None),
}


def is_band(graph, window):
    for tokens, past in product(TOKENS, PAST):
        values = interpret(graph, {"": np.zeros((tokens, past), FLOAT32)})[""]
        ages = np.arange(past, past + tokens)[:, None] - np.arange(past + tokens)
        is_seen = (window == UNMASKED) | (ages >= 0) & (ages < (window or 99))
        if not np.where(is_seen, values == 0, values <= -1e4).all():
            return False
    return True


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_proved_to_be_a_band_only_if_it_is_one(name):
    builder, (spell, window) = build.GraphBuilder(), MASKS[name]
    tokens, past = dimension("tokens", TOKENS, "").extent, dimension("past", PAST, "").extent
    builder.input("", TensorType(FLOAT32, (tokens, past)))
    query = build.unsqueeze(cast(build.positions(tokens), INT64) + past, [1])
    key = build.unsqueeze(cast(build.positions(past + tokens), INT64), [0])
    mask = spell(SimpleNamespace(tokens=tokens, past=past, total=past + tokens, query=query, key=key))
    assert Masks().window(mask, tokens, past + tokens) == window
    graph = builder.finish({"": mask})
    assert is_band(graph, window) if window is not None else not any(is_band(graph, w) for w in range(UNMASKED, 14))
