"""The templates. They lie beside this file in a wheel, and at the top of the repository in a checkout."""

from functools import cache
from pathlib import Path

import jinja2

_HERE = Path(__file__).parent
ROOT = _HERE if (_HERE / "kernels").is_dir() else _HERE.parent.parent / "templates"


@cache
def environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(ROOT),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
