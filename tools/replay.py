"""Show how the kernels and manifests of a set of models differ between two commits, on every built-in target.

A refactor should show nothing. Both commits compile the same model files, through the public interface alone. What a
commit writes is kept in the work folder, so the next comparison with it takes half as long.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zlib
from argparse import ArgumentParser
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from difflib import unified_diff
from fnmatch import fnmatch
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

ROOT = Path(__file__).parents[1]
NETWORKS = ("resnet18", "mobilenet_v2", "unet", "bert_base")
Job = tuple[str, str, dict[str, Any]]  # A folder's name, a model's path, and keywords for `compile`.


def list_jobs(models: Path) -> Iterator[Job]:
    """Networks meet every target. Each operator case meets the tensor cores, and one target that its name picks."""
    import onnx

    from benchmarks import networks
    from tests.frontends import onnx_cases, onnx_composite_cases
    from tests.kernels.test_selection import suppression
    from tests.kernels.test_unrolled import recurrent
    from tests.onnx_models import Case

    targets = sorted(path.stem for path in (ROOT / "nncompiler/targets").glob("*.json"))
    models.mkdir(parents=True, exist_ok=True)
    for name in NETWORKS:
        if not (path := models / f"{name}.onnx").exists():
            onnx.save(networks.build(name), path)
        for target, precision in [*product(targets, ["fp32"]), *product(["nvidia-hopper"], ["tf32", "fp16"])]:
            yield f"{name}-{target}-{precision}", str(path), {"target": target, "precision": precision, "batch": [1, 8]}
        yield f"{name}-mali-fp16-unfused", str(path), {"target": "mali", "precision": "fp16", "fuse": False, "batch": 1}
    others = {"suppression": Case(*suppression(100, 2)), "long_lstm": Case(*recurrent("LSTM", 4, 200))}
    for name, case in (onnx_cases.CASES | onnx_composite_cases.COMPOSITE_CASES | others).items():
        onnx.save(case.model, path := models / f"case-{name}.onnx")
        shape = {port: list(value.shape) for port, value in case.feeds.items()}
        for target, precision in (targets[zlib.crc32(name.encode()) % len(targets)], "fp32"), ("nvidia-hopper", "fp16"):
            options = {"target": target, "precision": precision, "shape": shape}
            yield f"case-{name}-{target}-{precision}", str(path), options


def compile_jobs(folder: Path, jobs: list[Job]) -> None:
    """Keep the kernels and the manifest, less the checksums of text: those would only repeat a difference."""
    import nncompiler

    for name, model, options in jobs:
        with TemporaryDirectory() as bundle:
            try:
                nncompiler.compile(model, bundle, **options)
            except nncompiler.CompileError as error:
                manifest = {"refused": str(error)}
            else:
                manifest = json.loads(Path(bundle, "manifest.json").read_bytes())
                manifest = {key: manifest[key] for key in manifest if key not in ("kernels", "runners", "checksum")}
            (kept := Path(bundle, "kernels")).mkdir(exist_ok=True)
            (kept / "manifest.json").write_text(json.dumps(manifest, indent=1))
            shutil.move(kept, folder / name)


def record(commit: str | None, jobs: list[Job], work: Path) -> Path:
    """The folder of what `commit` writes, or the working tree."""
    name = _git("rev-parse", "--short", commit).decode().strip() if commit else "working-tree"
    tree, folder = work / f"tree-{name}" if commit else ROOT, work / name
    if not commit:
        shutil.rmtree(folder, ignore_errors=True)
    elif not tree.exists():
        _git("archive", "--output", str(archive := work / "tree.tar"), name)
        with tarfile.open(archive) as files:
            files.extractall(tree, filter="data")
    folder.mkdir(exist_ok=True)
    missing, count = [job for job in jobs if not (folder / job[0]).exists()], os.cpu_count() or 1

    def share(number: int) -> None:
        command, environment = [sys.executable, __file__, "--compile", str(folder)], {"PYTHONPATH": str(tree)}
        subprocess.run(command, input=json.dumps(missing[number::count]).encode(), env=environment, check=True)

    with ThreadPoolExecutor(count) as threads:
        list(threads.map(share, range(count)))
    return folder


def compare(old: Path, new: Path, ignore: str) -> Iterator[str]:
    def lines(path: Path) -> list[str]:
        text = path.read_text(encoding="utf-8") if path.exists() else ""
        return (re.sub(ignore, "", text) if ignore else text).splitlines(keepends=True)

    for name in sorted({path.name for folder in (old, new) for path in folder.iterdir()}):
        if (before := lines(old / name)) != (after := lines(new / name)):
            yield from unified_diff(before, after, str(old / name), str(new / name))


def _git(*arguments: str) -> bytes:
    return subprocess.check_output(["git", *arguments], cwd=ROOT)


def main() -> int:
    parser = ArgumentParser(prog="python -m tools.replay", description=__doc__)
    parser.add_argument("old", nargs="?", default="HEAD", help="a commit (default: HEAD)")
    parser.add_argument("new", nargs="?", help="a commit (default: the working tree)")
    parser.add_argument("--only", default="*", metavar="PATTERN", help="of the compiles' names, as in 'unet-*'")
    parser.add_argument("--ignore", default="", metavar="REGEX", help="text that is cut from both sides first")
    parser.add_argument("--work", type=Path, default=ROOT / "build/replay", metavar="FOLDER")
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    jobs = [job for job in list_jobs(work / "models") if fnmatch(job[0], arguments.only)]
    old, new = (record(commit, jobs, work) for commit in (arguments.old, arguments.new))
    differing = 0
    for name, *_ in jobs:
        lines = list(compare(old / name, new / name, arguments.ignore))
        differing += bool(lines)
        sys.stdout.writelines(lines)
    print(f"{differing} of {len(jobs)} compiles differ", file=sys.stderr)
    return int(bool(differing))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--compile"]:
        compile_jobs(Path(sys.argv[2]), json.load(sys.stdin))
    else:
        sys.exit(main())
