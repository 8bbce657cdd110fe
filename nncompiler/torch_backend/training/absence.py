"""PyTorch's tensors while their values are on the device. Whatever touches one brings them all back first.

Hooks on modules would miss a parameter that is logged, averaged, copied or pickled. So for that time each tensor has a
subclass of its own class, through whose `__torch_function__` every use of it goes.
"""

import copy
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

_PROPERTIES = "shape dtype device layout ndim is_cpu is_cuda is_meta is_sparse is_leaf requires_grad grad grad_fn"
_METHODS = "size dim numel nelement element_size stride is_floating_point is_complex __len__ __hash__"
_NEEDS_NO_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    torch.Tensor.grad.__set__,
}

unwatched: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass


class Absence:
    def __init__(self, tensors: Sequence[Any], recall: Callable[[], None]) -> None:
        """`recall` must restore the values, and `end` this."""
        self._classes = [(tensor, type(tensor)) for tensor in tensors]
        recall = torch.compiler.disable(recall, reason="the tensors are on the device: call the step's sync() first")
        watching = {kind: _watching(kind, recall) for kind in set(map(type, tensors))}
        for tensor, kind in self._classes:
            tensor.__class__ = watching[kind]

    def end(self) -> None:
        for tensor, kind in self._classes:
            tensor.__class__ = kind


def _watching(kind: type, recall: Callable[[], None]) -> type:
    class Absent(kind):  # type: ignore[misc]
        @classmethod
        def __torch_function__(cls, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
            if function not in _NEEDS_NO_VALUES:
                recall()
            with unwatched():
                return function(*arguments, **keywords or {})

        def __deepcopy__(self, copies: dict[int, Any]) -> Any:
            recall()
            return copy.deepcopy(self, copies)

        def __reduce_ex__(self, protocol: Any) -> Any:
            recall()
            return self.__reduce_ex__(protocol)

    Absent.__name__ = kind.__name__
    return Absent


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C waits until the end. Python raises it only in the main thread."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    caught: list[int] = []
    earlier = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)
        if caught:
            signal.raise_signal(signal.SIGINT)
