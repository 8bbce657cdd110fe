"""What the cost models of all algorithms share."""

from ..targets import Target

_CACHE_SPEEDUP = 2.0


def launch_seconds(target: Target) -> float:
    return target.launch_us * 1e-6


def weight_seconds(elements: float, target: Target) -> float:
    """Weights come from memory: the other layers push them out of the cache between two runs."""
    return 4 * elements / (target.bandwidth_gb * 1e9)


def activation_seconds(elements: float, target: Target) -> float:
    """Activations that fit in the cache are still there from the launch before."""
    is_cached = 4 * elements <= target.shared_cache / 2
    return weight_seconds(elements, target) / (_CACHE_SPEEDUP if is_cached else 1)


def fma_seconds(fmas: float, target: Target) -> float:
    return 2 * fmas / (target.gflops * 1e9)


def overlap(*seconds: float) -> float:
    """The time for activities that run together, imperfectly: a softened maximum."""
    return float(sum(part**3 for part in seconds) ** (1 / 3))
