"""Write plans out as a bundle: the manifest, the weights, the kernels and the runners."""

from .writer import BundleWriter

__all__ = ["BundleWriter"]
