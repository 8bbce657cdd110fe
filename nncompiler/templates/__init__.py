"""Where the templates are: beside this file in a wheel, and at the top of the repository in a checkout."""

from pathlib import Path

_HERE = Path(__file__).parent
ROOT = _HERE if (_HERE / "kernels").is_dir() else _HERE.parent.parent / "templates"
