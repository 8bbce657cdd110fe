"""The C runner of a bundle: the parts in templates/c, joined into NAME.c and main.c."""

import json
import re
from collections.abc import Iterator

from .. import templates
from ..ir import require
from ..runtime.quirks import Build, Choice, Forms, Mesa, Needs, Pocl
from ..templates import environment
from .image import Image

_QUIRKS = {
    f"{group.__name__.upper()}_{name}": value
    for group in (Choice, Mesa, Needs, Forms, Build, Pocl)
    for name, value in vars(group).items()
    if not name.startswith("_")
}

# NAME.h must not hide a header that the C library includes, nor NAME_create clash with one of its functions.
_TAKEN = re.compile(
    r"main|alloca|assert|complex|ctype|dlfcn|endian|errno|fcntl|features|fenv|float|glob|inttypes|limits|locale|malloc"
    r"|math|pthread|sched|setjmp|signal|std(alloc|arg|atomic|bool|def|int|io|lib)|strings?|threads|time|unistd"
    r"|wchar|wctype|cnd|epoll|memfd|mtx|pthread_\w+|sem|thrd|timer|timerfd|tss",
    re.IGNORECASE,
)


def check_name(name: str) -> None:
    is_identifier = isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name)
    require(is_identifier, f"--name must be a letter followed by at most 63 letters, digits or _, not {name!r}")
    require(not _TAKEN.fullmatch(name), f"--name {name} would clash with main.c or the C library: choose another")


def runner_files(name: str, image: Image | None = None) -> Iterator[tuple[str, str]]:
    """`image` is what the library embeds."""

    def render(template: str) -> str:
        context = {"name": name, "image": image, "parts": parts, "quirks": _QUIRKS, "literal": json.dumps}
        return environment().get_template(f"c/{template}.j2").render(context)

    def parts(*files: str) -> str:
        """They are plain C, in which NN_ and nn_ stand for the prefix of the public names."""
        text = "\n\n".join((templates.ROOT / "c" / file).read_text(encoding="utf-8").strip() for file in files)
        return re.sub(r"\b(nn|NN)_", lambda match: f"{name if match[1] == 'nn' else name.upper()}_", text)

    yield f"{name}.h", parts("api.h") + "\n"
    yield f"{name}.c", render("library.c")
    yield "main.c", render("main.c")
    yield "CMakeLists.txt", render("CMakeLists.txt")
