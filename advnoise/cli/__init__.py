"""The ``advnoise`` command: parse, call, print."""

import sys
import warnings

from advnoise.cli.commands import app


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app(prog_name="advnoise")
    except (ValueError, TypeError, OSError, ImportError, AttributeError, RuntimeError) as error:
        # A loader's worker puts its traceback in front of the message.
        lines = str(error).strip().splitlines() or [repr(error)]
        shown = lines[-1:] if "Original Traceback" in str(error) else lines[:2]
        sys.exit("Error: " + "\n".join(line.strip()[:400] for line in shown))
