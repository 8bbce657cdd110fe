"""A bundle's kernels: dealing them into programs, and getting each from the bundle, the cache or a build."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import pyopencl as cl

from .building import Builder, program_key, unsealed
from .bundle import Prebuilt
from .caches import spare_pyopencl_its_cache
from .errors import DeviceError
from .pocl import pocl_cache_fault
from .progress import Progress
from .quirks import Build, Pocl
from .workers import Workers, workers_worth_starting


class Programs:
    """Kernels on one device, from their sources by name. Each is built at most once."""

    def __init__(
        self,
        queue: cl.CommandQueue,
        sources: Mapping[str, str],
        per_program: int = 1,
        prebuilt: Mapping[str, Prebuilt] | None = None,
    ) -> None:
        spare_pyopencl_its_cache()
        self._builder, self._sources, self._per_program = Builder(queue.context, queue.device), sources, per_program
        self._untried = dict(prebuilt or {})
        self._built: dict[str, cl.Program] = {}
        self._lock = threading.Lock()

    def kernels(self, names: Sequence[str]) -> list[cl.Kernel]:
        """A kernel object of its own for each name, so that each can keep its arguments."""
        with self._lock:
            self._load_prebuilt(set(names))
            missing = [name for name in dict.fromkeys(names) if name not in self._built]
            with Progress("Building kernels", len(missing)) as progress:
                self._build_all({self._joined(batch): batch for batch in self._batches(missing)}, progress)
            return [cl.Kernel(self._built[name], name) for name in names]

    def program(self, source: str) -> cl.Program:
        return self._builder.program(source)

    def built(self) -> Iterator[tuple[str, list[str], cl.Program]]:
        """The source and the kernels of each program so far."""
        for program, kernels in groupby(self._built, self._built.__getitem__):
            yield self._joined(names := list(kernels)), names, program

    def _load_prebuilt(self, wanted: set[str]) -> None:
        """The bundle says which kernels each holds, so it does not matter which plan comes first."""
        for key in [key for key, (names, _) in self._untried.items() if wanted.intersection(names)]:
            names, entry = self._untried.pop(key)
            binary = unsealed(program_key(self._builder.device, self._joined(names)), entry)
            if binary and (program := self._builder.load(binary)):
                self._built.update(dict.fromkeys(names, program))

    def _batches(self, names: Sequence[str]) -> Iterator[list[str]]:
        """The kernels of each program. See `Build.SHARES`."""
        sizes = {name: len(self._sources[name].encode()) for name in names}
        total = sum(sizes.values())
        share = max(total // Build.SHARES, Build.LEAST_SHARE) if self._builder.uses_binaries else total
        chains = [
            name for name in names if sizes[name] > Pocl.LONG_CHAIN and self._builder.finishes(self._sources[name])
        ]
        alone = chains if len(chains) > 1 else []
        yield from ([name] for name in alone)
        batch: list[str] = []
        for name in (name for name in names if name not in alone):
            if batch and (len(batch) == self._per_program or sum(sizes[one] for one in (*batch, name)) > share):
                yield batch
                batch = []
            batch.append(name)
        if batch:
            yield batch

    def _joined(self, names: Sequence[str]) -> str:
        return "\n".join(self._sources[name] for name in names)

    def _build_all(self, batches: Mapping[str, Sequence[str]], progress: Progress) -> None:
        """`batches` has the names of the kernels in each source."""
        builder, missing = self._builder, []
        for source, names in batches.items():
            if program := builder.cached(source):
                self._built.update(dict.fromkeys(names, program))
                progress.advance(len(names))
            else:
                missing.append(source)
        with Workers(builder, workers_worth_starting(builder, missing)) as workers:
            for source, binary in workers.share(missing, lambda source: progress.advance(len(batches[source]))):
                if binary and (program := builder.load(binary)):
                    builder.store(source, binary)
                    self._built.update(dict.fromkeys(batches[source], program))
                else:
                    self._build_together(batches[source])

    def _build_together(self, names: Sequence[str]) -> None:
        """As one program, or else one by one: the whole may pass a limit that no part does, or a part is at fault."""
        try:
            self._built.update(dict.fromkeys(names, self.program(self._joined(names))))
        except cl.Error as error:
            if len(names) == 1:
                fault = pocl_cache_fault(self._builder.device.platform)
                raise DeviceError(f"the driver cannot build {names[0]}:\n{fault or error}") from None
            for name in names:
                self._build_together([name])
