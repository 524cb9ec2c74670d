"""Lets ``python -m advnoise`` and ``torchrun -m advnoise`` run the command."""

from advnoise.cli import main

main()
