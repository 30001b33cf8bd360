"""SCSI disk emulation over a backing store."""
