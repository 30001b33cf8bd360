"""The commands of a disk, one module for each subject."""
