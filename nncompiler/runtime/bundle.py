"""Reading a bundle's files, and refusing any that the manifest does not vouch for."""

import contextlib
import io
import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .errors import BundleError

FORMAT_VERSION, VERSION_WITHOUT_FORMS = 3, 2
PENDING = ".nncompile-pending"
TOKENIZER_FILE, TEMPLATE_FILE = "tokenizer.json", "chat_template.jinja"


class Prebuilt(NamedTuple):
    """A program that came with a bundle. It serves a device whose key for those kernels is the same as its own."""

    kernels: Sequence[str]
    entry: bytes  # As in the program cache, and not yet checked.


def program_file(key: str) -> str:
    return f"programs/{key}.bin"


def text_checksum(text: bytes) -> int:
    """Carriage returns do not count, because version control may add them."""
    return zlib.crc32(text.replace(b"\r", b""))


def open_file(directory: Path, name: str) -> io.BufferedReader:
    """A compile moves its finished files into place one by one. Until it has, they override the old ones."""
    try:
        return (directory / PENDING / name).open("rb")
    except OSError:
        return (directory / name).open("rb")


def damaged(path: Path) -> BundleError:
    return BundleError(f"{path} is damaged, or belongs to another bundle: copy or compile the bundle again")


def read_manifest(directory: Path) -> dict[str, Any]:
    path = directory / "manifest.json"
    try:
        with open_file(directory, path.name) as file:
            text = file.read()
        manifest: dict[str, Any] = json.loads(text)
        version = manifest["format_version"]
    except OSError as error:
        raise BundleError(f"{directory} is not a bundle: cannot read {path.name}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise damaged(path) from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise BundleError(
            f"{path} has format version {version!r}, and this runner reads up to {FORMAT_VERSION}: "
            "use the runner that came with the bundle, or compile it again"
        )
    if manifest.get("checksum") != text_checksum(text.rpartition(b'"checksum"')[0]):
        raise damaged(path)
    return manifest


def forms_in(manifest: dict[str, Any]) -> list[dict[str, Any]]:
    """The manifest of each form, as if the bundle had no other, in order of preference."""
    shared = {key: value for key, value in manifest.items() if key != "forms"}
    merged = (shared | form for form in manifest.get("forms", [{}]))
    return [{key: value for key, value in form.items() if value is not None} for form in merged]


def read_kernels(directory: Path, manifest: dict[str, Any]) -> dict[str, str]:
    """Every source by name. They are built later, by when the folder may hold another bundle or be gone."""
    return {name: read_text(directory, f"kernels/{name}.cl", crc) for name, crc in manifest["kernels"].items()}


def read_programs(directory: Path, manifest: dict[str, Any]) -> dict[str, Prebuilt]:
    """Those that can be read, by key. The kernels of any other are built from their source."""
    programs = {}
    for key, kernels in manifest.get("programs", {}).items():
        with contextlib.suppress(OSError), open_file(directory, program_file(key)) as file:
            programs[key] = Prebuilt(kernels, file.read())
    return programs


def read_text(directory: Path, name: str, checksum: int) -> str:
    try:
        with open_file(directory, name) as file:
            text = file.read().replace(b"\r", b"")
    except OSError as error:
        raise BundleError(f"cannot read {directory / name}: {error.strerror}") from None
    if text_checksum(text) != checksum:
        raise damaged(directory / name)
    return text.decode()
