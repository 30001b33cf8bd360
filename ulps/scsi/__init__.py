"""SCSI commands, status and sense, as both ends know them."""
