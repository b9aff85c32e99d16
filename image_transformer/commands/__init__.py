"""The command line, and what another experiment needs for its own."""

from image_transformer.commands.command_line import CommandLine, config_from, figure_path

__all__ = ["CommandLine", "config_from", "figure_path"]
