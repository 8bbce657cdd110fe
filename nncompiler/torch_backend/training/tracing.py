"""A forward pass, its loss and its gradients as one FX graph with no side effects."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import LocalSource
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._pytree import tree_map_only

from ...frontends.pytorch.decompositions import decompositions
from ...frontends.pytorch.exported import refusing
from ...ir import require
from .batches import Axis, Batch
from .setup import Setup, Subject


@dataclass(frozen=True)
class Trace:
    """`module` takes the loss's scale, the setup's tensors and the batch's.

    It gives the loss, and for each of the setup's tensors its gradient or None, and then what has become of each.
    """

    module: Any
    batch: Sequence[Any]  # Fake tensors, whose varying sizes are symbolic.
    holds_for: Callable[[Batch], bool]  # Whether the model would take the same path with these shapes.


class Captured(BaseException):
    """The forward pass uses tensors that the setup lacks. They could change, so they must not become constants."""

    def __init__(self, tensors: Collection[Any]) -> None:
        self.tensors = tensors


def trace(subject: Subject, setup: Setup, batch: Batch, varying: Collection[Axis], *, explores: bool) -> Trace:
    """If it `explores`, it may raise Captured. If not, such tensors are taken to be made anew by each call."""

    def step(scale: Any, tensors: Sequence[Any], given: Sequence[Any]) -> list[Any]:
        trained = {number: tensors[number].detach().requires_grad_() for number in setup.cohorts}
        tensors = [trained.get(number, tensor) for number, tensor in enumerate(tensors)]
        (*inputs, target), keywords = batch.with_tensors(given)
        stand_ins = dict(zip(map(id, setup.tensors), tensors, strict=True))
        with _standing_in(subject, stand_ins) as latest, _Substituting(stand_ins) as substituting:
            loss = subject.loss_function(subject.model(*inputs, **keywords), target)
            if explores and substituting.strangers:
                raise Captured(substituting.strangers.values())
            require(isinstance(loss, torch.Tensor) and loss.numel() == 1, "the loss must be a tensor of one element")
            require(loss.requires_grad, "the loss depends on none of the optimiser's parameters")
            is_bypassed = {id(setup.tensors[number]) for number in trained} & set(map(id, _leaves(loss)))
            require(not is_bypassed, "a custom function is given a parameter that it did not get from its module")
            after = [latest[id(tensor)]().detach() for tensor in setup.tensors]
            with torch.autocast("cpu", enabled=False):
                seed = scale.to(loss.dtype).expand(loss.shape)
                found = torch.autograd.grad(loss, list(trained.values()), seed, allow_unused=True)
        gradients = dict(zip(trained, found, strict=True))
        return [loss.detach(), *map(gradients.get, range(len(tensors))), *after]

    shapes = ShapeEnv(duck_shape=False) if varying else None
    mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    given = [_fake(mode, tensor, number, varying) for number, tensor in enumerate(batch.tensors)]
    with refusing("PyTorch cannot trace the step"), _tracing(), mode:
        tensors = [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in setup.tensors]
        functional = dispatch_functionalize(step, FunctionalTensorMode())
        module = make_fx(functional, decompositions())(torch.empty(()), tensors, given)
    module.graph.eliminate_dead_code()
    traced, guards = batch.shapes, shapes.produce_guards_expression(given, ignore_static=False) if shapes else None

    def holds_for(other: Batch) -> bool:
        return bool(shapes.evaluate_guards_expression(guards, _blanks(other))) if shapes else other.shapes == traced

    return Trace(module, given, holds_for)


def _leaves(loss: Any) -> list[Any]:
    """The tensors to which its gradient flows."""
    nodes, seen = [loss.grad_fn] if loss.grad_fn else [], set[Any]()
    for node in nodes:
        new = {following for following, _ in node.next_functions if following} - seen
        nodes += new
        seen |= new
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _blanks(batch: Batch) -> list[Any]:
    return [torch.empty(tensor.shape, device="meta") for tensor in batch.tensors]


def _fake(mode: Any, tensor: Any, number: int, varying: Collection[Axis]) -> Any:
    kinds = [DimDynamic.DYNAMIC if (number, axis) in varying else DimDynamic.STATIC for axis in range(tensor.ndim)]
    blank, source = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"), LocalSource(f"batch{number}")
    return mode.from_tensor(blank, source=source, symbolic_context=StatelessSymbolicContext(kinds) if varying else None)


def _no_hooks(*_: Any, **__: Any) -> Iterator[None]:
    yield


@contextmanager
def _tracing() -> Iterator[None]:
    """Libraries ask those two flags whether they may look at a tensor's values. oneDNN would hide an LSTM.

    A checkpointed function is simply called. Run again, it would not draw the same random numbers.
    """
    with ExitStack() as stack:
        stack.enter_context(patch.object(checkpoint, "_checkpoint_without_reentrant_generator", _no_hooks))
        stack.enter_context(patch.object(checkpoint.CheckpointFunction, "apply", lambda run, _, *given: run(*given)))
        stack.enter_context(patch.multiple(torch.compiler, _is_compiling_flag=True, _is_exporting_flag=True))
        stack.enter_context(torch.backends.mkldnn.flags(False, allow_tf32=None))
        stack.enter_context(enable_python_dispatcher())
        stack.enter_context(torch.enable_grad())
        yield


class _Substituting(TorchFunctionMode):  # type: ignore[misc]
    """For code that has its own references to parameters, as a penalty over a list of them does."""

    def __init__(self, stand_ins: Mapping[int, Any]) -> None:
        super().__init__()
        self._stand_ins = stand_ins
        self.strangers: dict[int, Any] = {}

    def _substitute(self, tensor: Any) -> Any:
        if id(tensor) not in self._stand_ins and not is_fake(tensor):
            self.strangers[id(tensor)] = tensor
        return self._stand_ins.get(id(tensor), tensor)

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        arguments, keywords = tree_map_only(torch.Tensor, self._substitute, (arguments, keywords or {}))
        return function(*arguments, **keywords)


@contextmanager
def _standing_in(subject: Subject, stand_ins: Mapping[int, Any]) -> Iterator[dict[int, Callable[[], Any]]]:
    """The modules have other tensors, by the ids of their own, and are afterwards as they were.

    It yields a way to find each, since a module may replace a buffer and not write to it.
    """
    saved = {module: vars(module).copy() for module in subject.modules()}
    latest: dict[int, Callable[[], Any]] = {key: lambda x=tensor: x for key, tensor in stand_ins.items()}  # type: ignore[misc]
    try:
        for module, attributes in saved.items():
            for kind in "_parameters", "_buffers":
                own = vars(module)[kind] = {name: stand_ins.get(id(x)) for name, x in attributes[kind].items()}
                latest |= {id(x): partial(own.get, name) for name, x in attributes[kind].items()}
        yield latest
        for module, attributes in saved.items():
            made = [
                name
                for name, x in module._buffers.items()
                if x is not None and attributes["_buffers"].get(name) is None
            ]
            require(not made, f"{type(module).__name__} makes its buffers {made} as it runs: call the model once first")
    finally:
        for module, attributes in saved.items():
            vars(module).clear()
            vars(module).update(attributes)
