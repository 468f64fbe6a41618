"""What ISN's four commands share: -h, --version, shell completion, and help by task."""

from collections.abc import Mapping
from typing import Annotated

import typer

from isn_common.version import VERSION

#: By the title of a task: its subcommands, each with an example. The first stands for the task.
Tasks = Mapping[str, Mapping[str, str]]


def new_app(program: str, summary: str) -> typer.Typer:
    app = typer.Typer(
        help=summary,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )

    def print_version(context: typer.Context, wanted: bool) -> None:
        if wanted and not context.resilient_parsing:  # which completion does
            print(program, VERSION)
            raise typer.Exit

    option = typer.Option(
        "--version", callback=print_version, is_eager=True, help="Print the version and exit."
    )

    @app.callback()
    def options(version: Annotated[bool, option] = False) -> None:
        pass

    return app


def group_by_task(app: typer.Typer, tasks: Tasks) -> None:
    """List the app's subcommands in the order of the tasks, and end each help with examples."""
    commands = {
        command.name or getattr(command.callback, "__name__", ""): command
        for command in app.registered_commands
    }
    groups = {group.name: group for group in app.registered_groups}
    app.registered_commands = []
    for title, examples in tasks.items():
        for name, example in examples.items():
            if command := commands.pop(name, None):
                command.rich_help_panel = title
                command.epilog = f"Example:\n\n$ {example}"
                app.registered_commands.append(command)
            elif group := groups.get(name):
                group.rich_help_panel = title
    app.registered_commands += commands.values()
    # Some versions of Typer join lines that have no empty one between them.
    firsts = (f"$ {next(iter(examples.values()))}" for examples in tasks.values())
    app.info.epilog = "\n\n".join(["An example of each task:", *firsts])
