"""The Python runner of a bundle: the modules of templates/python, joined into one file."""

import ast
from collections.abc import Iterator

from .. import templates
from ..codegen.kernel import environment

_MODULES = (
    "pickling",
    "errors",
    "bundle",
    "caches",
    "pocl",
    "programs",
    "devices",
    "memory",
    "plans",
    "shapes",
    "model",
)


def runner_files() -> Iterator[tuple[str, str]]:
    imports: set[str] = set()
    sections = []
    for module in _MODULES:
        text = (templates.ROOT / "python" / f"{module}.py").read_text(encoding="utf-8")
        tree = ast.parse(text)
        heading = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        imports.update(ast.unparse(node) for node in heading if not getattr(node, "level", 0))
        body = "\n".join(text.splitlines()[heading[-1].end_lineno if heading else tree.body[0].end_lineno :])
        sections.append((str(ast.get_docstring(tree)).splitlines(), body.strip()))
    ordered = sorted(imports, key=lambda line: (line.startswith("from"), line))
    yield "runner.py", environment().get_template("python/runner.py.j2").render(imports=ordered, sections=sections)
    yield "__init__.py", environment().get_template("python/package.py.j2").render()
