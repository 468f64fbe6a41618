"""Writing a report: one HTML file that needs nothing else, with users' text escaped."""

from pathlib import Path
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from isn_controller.drawing.colours import UNCOUNTED, load_colour, load_width
from isn_controller.drawing.heatmap import cells_svg
from isn_controller.errors import InputError


def environment(package: str) -> Environment:
    """Return the templates in a package's `templates` folder, which may extend the shared ones."""
    templates = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader("isn_controller.drawing")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(
        load_colour=load_colour,
        load_width=load_width,
        uncounted_colour=UNCOUNTED,
        cells_svg=cells_svg,
    )
    return templates


def write_page(path: Path, package: str, template: str, **values: Any) -> None:
    html = environment(package).get_template(template).render(values)
    try:
        path.write_text(html, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
