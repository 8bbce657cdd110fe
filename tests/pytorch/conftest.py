import pytest


@pytest.fixture(autouse=True)
def fresh_torch():
    import torch

    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def separate_memory(monkeypatch):
    """Treat the device as a GPU is treated: every tensor is copied to it, and back."""
    from nncompiler.runtime import devices
    from nncompiler.torch_backend import function, memory

    found = memory.Memory(memory.memory_of(devices.select_device(None)).queue)
    monkeypatch.setattr(function, "memory_of", lambda device: found)
    return found
