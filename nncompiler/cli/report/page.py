"""A profile as one HTML page, with no scripts and nothing to fetch."""

import jinja2
from markupsafe import Markup

from ... import templates
from ...driver.version import __version__
from ...profiling.results import Profile
from ..common import printable
from . import charts, sheets


def _as_text(value: object) -> object:
    return value if isinstance(value, Markup) else printable(value)


def render_page(profile: Profile) -> str:
    loader = jinja2.FileSystemLoader(templates.ROOT / "report")
    environment = templates.environment().overlay(loader=loader, autoescape=True, finalize=_as_text)
    shared = {"charts": charts, "sheets": sheets, "version": __version__}
    return environment.get_template("page.html.j2", globals=shared).render(profile=profile)
