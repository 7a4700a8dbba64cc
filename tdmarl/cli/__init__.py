"""The `tdmarl` command: argument parsing and printing."""

from tdmarl.cli._main import main

__all__ = ["main"]
