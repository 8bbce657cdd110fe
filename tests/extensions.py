"""What the default OpenCL device offers."""

from nncompiler.runtime.devices import select_device


def has_extension(name):
    return name in select_device(None).extensions.split()
