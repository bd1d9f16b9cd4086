"""The `graphdrop` command."""

from graphdrop.cli.commands import main as main
