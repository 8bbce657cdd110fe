"""manifest.json, and the files that it refers to. docs/bundle.md describes the format."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..ir import Graph, Port, Precision
from ..ir.graph import KEY
from ..ir.sizes import Extent
from ..runtime.bundle import FORMAT_VERSION, VERSION_WITHOUT_FORMS, Prebuilt, program_file, text_checksum
from ..schedule.plan import PlacedPlan, each_call
from ..schedule.storage import state_bytes
from ..schedule.weights import WeightFile
from ..targets import Target
from . import c, python
from .decoder import Language, describe_decoder, text_files
from .image import write_image
from .kernels import KernelFiles
from .ownership import MANIFEST_FILE
from .plans import describe_plan


class Interface(NamedTuple):
    inputs: Sequence[Port]  # As the model declares them.
    outputs: Sequence[Port]
    # For each plan: those of both with independent rows, and what is negative where another plan is faster.
    uses: Sequence[tuple[Collection[str], Collection[str], Extent]]
    language: Language | None


class Bundle(NamedTuple):
    """With the weights, all that a runner needs."""

    manifest: dict[str, Any]
    kernels: dict[str, str]
    texts: dict[str, str]  # Other files, by name.
    programs: Mapping[str, Prebuilt] = {}  # By key.


def describe(
    plans: Sequence[PlacedPlan[str]],
    interface: Interface,
    target: Target,
    precision: Precision,
    weights: WeightFile,
    numbers: Iterator[int],
) -> Bundle:
    """One form. Any plans after the interface's are a language model's samplers. `numbers` are for its kernels."""
    files, language, count = KernelFiles(numbers), interface.language, len(interface.uses)
    described = [describe_plan(plan, *use, files) for plan, use in zip(plans[:count], interface.uses, strict=True)]
    state = _state([placed.plan.graph for placed in plans[:count]])
    texts = text_files(language.decoder) if language else {}
    decoder = language and describe_decoder(language, checksums(texts), plans[count:], files)
    kernels, launches = dict(files.sources()), [call.launch for plan in plans for call in each_call(plan.calls)]
    requires = {  # So that a runner can refuse a device before building anything.
        "work_group": max((launch.grid.work_group or 1 for launch in launches), default=1),
        "allocation": max([*weights.segments, *(size for plan in plans for size in plan.arenas)], default=0),
        "extensions": files.extensions(),
        "ptx": max((launch.ptx for launch in launches), default=0) or None,
    }
    images = [{"segment": segment, "pixel": pixel} for segment, pixel in weights.images]
    manifest = {
        "target": target.to_json(),
        "requires": requires,
        "precision": precision,
        **({"input_alignment": target.input_alignment} if target.input_alignment else {}),
        "inputs": [{"name": port.name, "dtype": port.dtype.name, "shape": port.shape} for port in interface.inputs],
        "outputs": [{"name": port.name, "dtype": port.dtype.name, "shape": port.shape} for port in interface.outputs],
        "weights": {"segments": weights.segments, "crc32": weights.checksum, "extents": weights.extents}
        | ({"images": images} if images else {}),
        "kernels": checksums(kernels),
        **({"state": state} if state else {}),
        **({"decoder": decoder} if decoder else {}),
        "plans": described,
    }
    return Bundle(manifest, kernels, texts)


def write(bundle: Bundle, directory: Path, name: str, version: str, *, embed: bool) -> None:
    """All but the weights. An image's manifest lists no runners, since the C runner holds that manifest's checksum."""
    format_version = FORMAT_VERSION if "forms" in bundle.manifest else VERSION_WITHOUT_FORMS
    heading = {"format_version": format_version, "compiler": f"nncompiler {version}"}
    files = {f"kernels/{kernel}.cl": source.encode() for kernel, source in bundle.kernels.items()}
    if bundle.programs:
        heading["programs"] = {key: program.kernels for key, program in bundle.programs.items()}
        files |= {program_file(key): program.entry for key, program in bundle.programs.items()}
    image = None
    if embed:
        manifest, checksum = _sealed(heading | bundle.manifest)
        image = write_image(directory, name, files | {MANIFEST_FILE: manifest}, checksum)
    runners = dict([*python.runner_files(), *c.runner_files(name, image)])
    listed = {"runners": checksums(runners) | (image.files if image else {})}
    files |= {file: text.encode() for file, text in (runners | bundle.texts).items()}
    files[MANIFEST_FILE], _ = _sealed(heading | listed | bundle.manifest)
    (directory / "kernels").mkdir()
    for file, contents in files.items():
        (directory / file).parent.mkdir(exist_ok=True)
        (directory / file).write_bytes(contents)


def _sealed(members: Mapping[str, Any]) -> tuple[bytes, int]:
    """A manifest and its last member, which is the checksum of all the text before that member's name."""
    head = json.dumps(members, indent=1).removesuffix("\n}") + ",\n "
    checksum = text_checksum(head.encode())
    return f'{head}"checksum": {checksum}\n}}\n'.encode(), checksum


def unchained(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """With each chain replaced by the launches that it stands for."""

    def apart(launches: Sequence[Any]) -> list[Any]:
        steps = ({**step, "launches": apart(step["launches"])} if "while" in step else step for step in launches)
        kept = (step for step in steps if not step.get("kernel", "").endswith("_chain_reset"))
        return [link for launch in kept for link in launch.get("links", [launch])]

    changes = {
        "plans": [{**plan, "launches": apart(plan["launches"])} for plan in manifest.get("plans", ())],
        "forms": list(map(unchained, manifest.get("forms", ()))),
    }
    return {key: changes.get(key, value) for key, value in manifest.items()}


def _state(graphs: Sequence[Graph]) -> list[dict[str, Any]]:
    first = graphs[0]

    def room(output: str) -> int:
        return max(state_bytes(graph, output) for graph in graphs)

    return [
        {"input": list(first.inputs).index(fed), "output": list(first.outputs).index(output), "bytes": room(output)}
        | {"in_place": output in first.in_place, "is_seed": fed == KEY}
        for output, fed in first.state.items()
    ]


def checksums(texts: Mapping[str, str]) -> dict[str, int]:
    return {name: text_checksum(text.encode()) for name, text in texts.items()}
