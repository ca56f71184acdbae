"""Runs the command line for `python -m russet`."""

from russet.cli import main

main()
