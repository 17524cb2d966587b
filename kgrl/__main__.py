"""Entry point of `python -m kgrl`, for when the `kgrl` script is not on PATH, as in a Ray job."""

from kgrl.cli import main

main()
