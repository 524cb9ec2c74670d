"""A file for each command. It imports the library only when it runs, so ``--help`` is instant."""

from typing import Annotated

from typer import Exit, Option, Typer

import advnoise
from advnoise.cli.commands.attack import attack
from advnoise.cli.commands.audit import audit
from advnoise.cli.commands.demo import demo
from advnoise.cli.commands.evaluate import evaluate
from advnoise.cli.commands.patch import patch
from advnoise.cli.commands.study import study
from advnoise.cli.commands.transfer import transfer
from advnoise.cli.commands.universal import universal

app = Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo, audit, attack, universal, patch, evaluate, transfer, study):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"advnoise {advnoise.__version__}")
        raise Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    # Here for --help. main() reads it, so that it may also follow the command.
    traceback: Annotated[
        bool, Option("--traceback", help="Show an error in full, with where it arose.")
    ] = False,
) -> None:
    """Test image classifiers against adversarial attacks and universal noise."""
