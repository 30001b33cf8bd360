"""The initiator: sessions that outlive their connections, over either datamover."""
