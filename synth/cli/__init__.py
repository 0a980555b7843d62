"""The `synth` command: parsing and printing only.

Each command imports what it needs inside its function, so that `synth --help` answers at once.
"""

from __future__ import annotations

import errno
import os
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from synth.cli import (
    advise,
    bound,
    calibrate,
    check,
    exact,
    export,
    import_xml,
    options,
    predict,
    report,
    run,
    solve,
    topology,
    verify,
)
from synth.errors import InputError, SynthError, diverting_guesses
from synth.version import __version__


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Of an option that takes one value, the parser would keep the last and drop the others."""
        for option, times in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            if times > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                raise InputError(
                    f"{'/'.join(option.opts)} is given {times} times, but takes one value; keep one"
                )
        return super().parse_args(ctx, args)


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    solve.solve,
    predict.predict,
    advise.advise,
    exact.exact,
    run.run,
    report.report,
    calibrate.calibrate,
    check.check,
    bound.bound,
    topology.topology,
    verify.verify,
    export.export,
):
    app.command(cls=_Command)(options.with_shaping(command))
app.command("import", cls=_Command)(options.with_shaping(import_xml.import_xml))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"collsynth {__version__}")
        raise typer.Exit


@app.callback()
def _synth(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Synthesize, verify and run collective-communication schedules for your GPU cluster.

    Exit codes: 0 done, 1 a check failed or nothing is feasible, 2 bad input.
    """


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line and exit. An error that the user can act on is one message, not a traceback."""
    print_once = cache(lambda text: print(f"warning: {text}", file=sys.stderr))
    try:
        with diverting_guesses(lambda guess: print_once(str(guess))), ExitStack() as stack:
            stack.callback(sys.stdout.flush)
            app(arguments, prog_name="synth")
    except OSError as error:
        if error.filename or error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EPIPE):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would fail again as it exits
        if error.errno != errno.EPIPE:
            print(
                f"error: cannot write the output ({error.strerror}); make room, or send it elsewhere",
                file=sys.stderr,
            )
        sys.exit(1)
    except SynthError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
