"""The commands that work on a URL with no mount."""
