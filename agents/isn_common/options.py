"""The command-line options that say how to reach the controller."""

from typing import Annotated

import typer

ControllerOption = Annotated[
    str,
    typer.Option(
        envvar="ISN_CONTROLLER", help="The controller's address; or several, with commas."
    ),
]
TlsOption = Annotated[
    str | None,
    typer.Option(envvar="ISN_TLS", metavar="FOLDER", help="Holds ca.pem, cert.pem and key.pem."),
]
