"""The ``advnoise`` command: parse, call, print."""

import re
import sys
import warnings

from advnoise.cli.commands import app

_NUMBER = re.compile(r"\[?[\d./]*\d[,\]]?")


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    words = [word for word in sys.argv[1:] if word != "--traceback"]
    try:
        app(_with_channels_joined(words), prog_name="advnoise")
    except (ValueError, TypeError, OSError, ImportError, AttributeError, RuntimeError) as error:
        if "--traceback" in sys.argv:
            raise
        # A loader's worker puts its traceback in front of the message.
        lines = str(error).strip().splitlines() or [repr(error)]
        shown = lines[-1:] if "Original Traceback" in str(error) else lines[:2]
        sys.exit("Error: " + "\n".join(line.strip()[:400] for line in shown))


def _with_channels_joined(words: list[str]) -> list[str]:
    """``--mean 0.485 0.456 0.406`` as one value. typer's options take a fixed number of words."""
    joined = list(words)
    for place in reversed(range(len(words))):
        values = words[place + 1 : place + 4]
        if words[place] in ("--mean", "--std") and all(map(_NUMBER.fullmatch, values)) and values:
            joined[place + 1 : place + 4] = [" ".join(values)]
    return joined
