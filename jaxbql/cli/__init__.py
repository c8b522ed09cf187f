"""The command line: arguments in, files out."""

from jaxbql.cli.arguments import main

__all__ = ["main"]
