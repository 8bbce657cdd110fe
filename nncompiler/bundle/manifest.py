"""manifest.json, and the files that it refers to. docs/bundle.md describes the format."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..ir import Graph, Node, Port, Precision
from ..ir.ops import BoundedCast
from ..runtime.bundle import FORMAT_VERSION, text_checksum
from ..schedule.plan import Call, PlacedPlan
from ..schedule.weights import WeightFile
from ..targets import Target
from . import c, python
from .kernels import KernelFiles
from .ownership import MANIFEST_FILE


class Interface(NamedTuple):
    inputs: Sequence[Port]  # As the model declares them.
    outputs: Sequence[Port]
    batched: Sequence[tuple[Collection[str], Collection[str]]]  # For each plan, those of both with independent rows.


class Bundle(NamedTuple):
    """With the weights, all that a runner needs."""

    manifest: dict[str, Any]
    kernels: dict[str, str]


def describe(
    plans: Sequence[PlacedPlan[str]], interface: Interface, target: Target, precision: Precision, weights: WeightFile
) -> Bundle:
    files = KernelFiles()
    described = [_plan(plan, *batched, files) for plan, batched in zip(plans, interface.batched, strict=True)]
    kernels, launches = dict(files.sources()), [call.launch for plan in plans for call in plan.calls]
    requires = {  # So that a runner can refuse a device before building anything.
        "work_group": max((launch.grid.work_group or 1 for launch in launches), default=1),
        "allocation": max([*weights.segments, *(size for plan in plans for size in plan.arenas)], default=0),
        "extensions": files.extensions(),
        "ptx": max((launch.ptx for launch in launches), default=0) or None,
    }
    manifest = {
        "target": target.to_json(),
        "requires": requires,
        "precision": precision,
        "inputs": [{"name": port.name, "dtype": port.dtype.name, "shape": port.shape} for port in interface.inputs],
        "outputs": [{"name": port.name, "dtype": port.dtype.name, "shape": port.shape} for port in interface.outputs],
        "weights": {"segments": weights.segments, "crc32": weights.checksum},
        "kernels": _checksums(kernels),
        "plans": described,
    }
    return Bundle(manifest, kernels)


def write(bundle: Bundle, directory: Path, name: str, version: str) -> None:
    """All but the weights. The manifest's last member is the checksum of all the text before that member's name."""
    runners = dict([*python.runner_files(), *c.runner_files(name)])
    heading = {"format_version": FORMAT_VERSION, "compiler": f"nncompiler {version}", "runners": _checksums(runners)}
    head = json.dumps(heading | bundle.manifest, indent=1).removesuffix("\n}") + ",\n "
    files = {f"kernels/{kernel}.cl": source for kernel, source in bundle.kernels.items()} | runners
    files[MANIFEST_FILE] = f'{head}"checksum": {text_checksum(head.encode())}\n}}\n'
    (directory / "kernels").mkdir()
    for file, text in files.items():
        (directory / file).write_text(text, encoding="utf-8", newline="\n")


def unchained(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """With each chain replaced by the launches that it stands for."""

    def apart(launches: Sequence[Any]) -> list[Any]:
        steps = ({**step, "launches": apart(step["launches"])} if "while" in step else step for step in launches)
        kept = (step for step in steps if not step.get("kernel", "").endswith("_chain_reset"))
        return [link for launch in kept for link in launch.get("links", [launch])]

    return {**manifest, "plans": [{**plan, "launches": apart(plan["launches"])} for plan in manifest["plans"]]}


def _plan(
    placed: PlacedPlan[str], batched_inputs: Collection[str], batched_outputs: Collection[str], files: KernelFiles
) -> dict[str, Any]:
    graph = placed.plan.graph
    return {
        "inputs": [_port(graph, node, name in batched_inputs, None) for name, node in graph.inputs.items()],
        "outputs": [
            _port(graph, node, name in batched_outputs, graph.open_axes.get(name))
            for name, node in graph.model_outputs.items()
        ],
        "arenas": placed.arenas,
        "peak_bytes": placed.peak_bytes,
        "launches": [_launch(call, files) for call in placed.calls],
    }


def _port(graph: Graph, node: Node, is_batched: bool, open_axes: Sequence[int] | None) -> dict[str, Any]:
    limits = next((user.op.range for user in graph.users[node] if isinstance(user.op, BoundedCast)), None)
    optional = {"range": limits, "open_axes": open_axes}
    return {"shape": node.shape, "batched": is_batched} | {key: value for key, value in optional.items() if value}


def _launch(call: Call[str], files: KernelFiles) -> dict[str, Any]:
    """A chain lists its links as launches too, so that tools can run them one by one."""
    launch = call.launch
    return {
        "kernel": files.name(launch, call.layers),
        "global_size": launch.grid.size,
        "local_size": launch.grid.work_group or None,
        "tensors": [{"space": a.space.value, "index": a.index, "offset": a.offset} for a in call.arguments],
        "scalars": list(launch.scalars.values()),
        "algorithm": call.algorithm,
        "layers": call.layers,
        "flops": launch.flops,
        "bytes": launch.bytes,
    } | ({"links": [_launch(link, files) for link in call.links]} if call.links else {})


def _checksums(texts: Mapping[str, str]) -> dict[str, int]:
    return {name: text_checksum(text.encode()) for name, text in texts.items()}
