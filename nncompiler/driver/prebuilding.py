"""--prebuild: run a new bundle on the chosen device, and keep the programs that its driver built."""

from dataclasses import replace

from ..ir import require
from ..runtime.building import Builder, cpu_flags, program_key, sealed
from ..runtime.bundle import Prebuilt
from ..runtime.devices import compute_capability
from ..runtime.executable import open_queue
from ..runtime.language import executable_kind
from ..runtime.quirks import Build, Choice
from .compilation import Compilation
from .cubins import assembled
from .output import Output


def prebuild(unit: Compilation, *, output: Output, device: str | None) -> Compilation:
    """The binaries are taken after a warm-up, because PoCL's hold only the work-group sizes that it has launched."""
    assert unit.bundle
    queue = open_queue(device)
    manifest, builder = unit.bundle.manifest, Builder(queue.context, queue.device)
    kind = executable_kind(manifest)
    output.weights.close()
    with open(output.weights.name, "rb") as weights, kind(queue, manifest, unit.bundle.kernels, weights) as executable:
        executable.warm_up()
        built = [(Choice.TRIAL, [], builder.program(Choice.TRIAL)), *executable.built_programs()]

    binaries = [builder.binary(program) for _, _, program in built]
    if compute_capability(queue.device):
        binaries = assembled(binaries, queue.device)
    name, programs = queue.device.name.strip(), {}
    for (source, kernels, _), binary in zip(built, binaries, strict=True):
        key = program_key(queue.device, source)
        require(binary and builder.load(binary), f"the driver of {name} cannot save programs: leave out --prebuild")
        programs[key] = Prebuilt(kernels, sealed(key, binary))
    if flags := sorted(cpu_flags(queue.device).intersection(Build.PREBUILT_FLAGS.split())):
        manifest = {"programs_need": " ".join(flags)} | manifest
    return replace(
        unit, bundle=unit.bundle._replace(manifest=manifest, programs=programs), prebuilt_for=executable.place
    )
