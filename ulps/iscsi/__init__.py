"""iSCSI (RFC 7143), both ends, and its TCP datamover."""
