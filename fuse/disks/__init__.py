"""Shows a LUN as the one file of a mount."""
