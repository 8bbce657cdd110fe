"""manifest.json, and the files that it refers to. docs/bundle.md describes the format."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from ..driver.options import Options
from ..driver.version import __version__
from ..ir import Array, Node, Port
from ..passes.narrowing import input_range
from ..schedule.chains import Argument, Call, chain_calls
from ..schedule.plan import Plan
from ..schedule.storage import Buffer, PackedConstant, Space
from ..targets import Target
from . import c, python
from .kernels import KernelFiles
from .ownership import MANIFEST_FILE, text_checksum
from .weights import WeightFile

FORMAT_VERSION = 1


class BundleWriter:
    def __init__(self, directory: Path, target: Target, options: Options) -> None:
        c.check_name(options.name)
        self._directory, self._target, self._options = directory, target, options
        self._stream = (directory / "weights.bin").open("wb")
        self._weights = WeightFile(self._stream, target.max_allocation)
        self._kernels = KernelFiles()
        self._plans: list[dict[str, Any]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._stream.close()

    def add(self, plan: Plan, batched_inputs: Collection[str], batched_outputs: Collection[str]) -> None:
        """The named inputs and outputs have independent rows, so the runner may split and pad them."""

        def ports(
            nodes: Mapping[str, Node], batched: Collection[str], open_axes: Mapping[str, object]
        ) -> list[dict[str, Any]]:
            return [
                {"shape": node.shape, "batched": name in batched}
                | ({"range": limits} if (limits := input_range(plan.graph, node)) else {})
                | ({"open_axes": open_axes[name]} if name in open_axes else {})
                for name, node in nodes.items()
            ]

        calls, arenas = self._calls(plan), plan.arenas
        if self._options.fuse:
            calls, arenas = chain_calls(calls, arenas, self._target, self._store)
        self._plans.append(
            {
                "inputs": ports(plan.graph.inputs, batched_inputs, {}),
                "outputs": ports(plan.graph.model_outputs, batched_outputs, plan.graph.open_axes),
                "arenas": arenas,
                "peak_bytes": plan.peak_bytes,
                "launches": list(map(self._describe, calls)),
            }
        )

    def _describe(self, call: Call) -> dict[str, Any]:
        """A chain lists its links as launches too, so that tools can run them one by one."""
        return {
            "kernel": self._kernels.name(call.kernel, call.layers),
            "global_size": call.grid.size,
            "local_size": call.grid.work_group or None,
            "tensors": [{"space": a.space.value, "index": a.index, "offset": a.offset} for a in call.arguments],
            "scalars": call.scalars,
            "algorithm": call.algorithm,
            "layers": call.layers,
            "flops": call.flops,
            "bytes": call.bytes,
        } | ({"links": list(map(self._describe, call.links))} if call.links else {})

    def _calls(self, plan: Plan) -> list[Call]:
        return [
            Call(
                launch.kernel,
                launch.grid,
                tuple(self._argument(buffer, launch.bases.get(buffer, 0), plan) for buffer in launch.buffers),
                tuple(launch.scalars.values()),
                step.algorithm,
                step.layers,
                launch.flops,
                launch.bytes,
            )
            for step in plan.steps
            for launch in step.launches
        ]

    def _argument(self, buffer: Buffer, base: int, plan: Plan) -> Argument:
        if buffer.constant:
            index, offset = self._weights.place(buffer.constant)
        else:
            index, offset = plan.places[buffer] if buffer.space is Space.ARENA else (buffer.port, 0)
        return Argument(
            buffer.space, index, offset // buffer.type.dtype.itemsize + base, range(offset, offset + buffer.type.nbytes)
        )

    def _store(self, table: Array) -> Argument:
        index, offset = self._weights.place(PackedConstant(table, lambda node: node))
        return Argument(Space.WEIGHTS, index, offset // table.itemsize)

    def finish(self, inputs: Sequence[Port], outputs: Sequence[Port]) -> dict[str, Any]:
        """Write everything but the weights, which are already out, and return the manifest."""

        def ports(declared: Sequence[Port]) -> list[dict[str, Any]]:
            return [{"name": port.name, "dtype": port.dtype.name, "shape": port.shape} for port in declared]

        def checksums(texts: Mapping[str, str]) -> dict[str, int]:
            return {name: text_checksum(text.encode()) for name, text in texts.items()}

        kernels = dict(self._kernels.sources())
        runners = dict([*python.runner_files(), *c.runner_files(self._options.name)])
        manifest = {
            "format_version": FORMAT_VERSION,
            "compiler": f"nncompiler {__version__}",
            "target": self._target.to_json(),
            "requires": self._requirements(),
            "precision": self._options.precision,
            "inputs": ports(inputs),
            "outputs": ports(outputs),
            "weights": self._weights.describe(),
            "kernels": checksums(kernels),
            "runners": checksums(runners),
            "plans": self._plans,
        }
        (self._directory / "kernels").mkdir()
        files = {f"kernels/{name}.cl": source for name, source in kernels.items()} | runners
        for name, text in (files | {MANIFEST_FILE: _sealed(manifest)}).items():
            (self._directory / name).write_text(text, encoding="utf-8", newline="\n")
        return manifest

    def _requirements(self) -> dict[str, Any]:
        """What a device must offer, so that a runner can refuse it before building anything."""
        groups = [launch["local_size"] or 1 for plan in self._plans for launch in plan["launches"]]
        buffers = [*self._weights.describe()["segments"], *(size for plan in self._plans for size in plan["arenas"])]
        return {
            "work_group": max(groups, default=1),
            "allocation": max(buffers, default=0),
            "extensions": self._kernels.extensions(),
        }


def _sealed(manifest: dict[str, Any]) -> str:
    """The text of a manifest. Its last member is the checksum of all the text before that member's name."""
    head = json.dumps(manifest, indent=1).removesuffix("\n}") + ",\n "
    return f'{head}"checksum": {text_checksum(head.encode())}\n}}\n'
