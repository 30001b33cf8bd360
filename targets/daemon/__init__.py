"""Serves the targets and exports of a configuration file, and follows its changes."""
