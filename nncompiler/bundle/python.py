"""The Python runner of a bundle: a copy of the package `runtime`, as one file that can be imported from anywhere."""

import ast
from collections.abc import Iterator
from graphlib import TopologicalSorter
from pathlib import Path

from .. import runtime
from ..templates import environment


def runner_files() -> Iterator[tuple[str, str]]:
    imports: set[str] = set()
    sections, order = {}, TopologicalSorter[str]()
    for path in sorted(Path(runtime.__file__).parent.glob("[a-z]*.py")):
        text = path.read_text(encoding="utf-8")
        tree = ast.parse(text)
        heading = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        own = [node for node in heading if isinstance(node, ast.ImportFrom) and node.level]
        order.add(path.stem, *(str(node.module) for node in own))
        imports.update(ast.unparse(node) for node in heading if node not in own)
        body = "\n".join(text.splitlines()[(heading or tree.body[:1])[-1].end_lineno :])
        sections[path.stem] = str(ast.get_docstring(tree)).splitlines(), body.strip()
    context = {
        "imports": sorted(imports, key=lambda line: (line.startswith("from"), line)),
        "sections": [sections[module] for module in order.static_order()],
    }
    yield "runner.py", environment().get_template("python/runner.py.j2").render(context)
    yield "__init__.py", environment().get_template("python/package.py.j2").render()
