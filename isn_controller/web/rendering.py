"""The page's templates. They escape all text."""

from functools import cache
from typing import Any

from jinja2 import Environment

from isn_controller.diagnosis.messages import duration, rate
from isn_controller.drawing.colours import describe_load
from isn_controller.drawing.page import environment
from isn_controller.errors import counted, plain, rounded
from isn_controller.web.concerns import KINDS, job_of


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


@cache
def _templates() -> Environment:
    templates = environment("isn_controller.web")
    templates.globals.update(counted=counted, job_of=job_of, kinds=KINDS)
    templates.filters.update(
        duration=duration,
        load=describe_load,
        number="{:,}".format,
        plain=plain,
        rate=rate,
        rounded=rounded,
    )
    return templates
