"""How an interceptor, which stands around a server's requests, keeps a reply from leaving."""


class LostReplyError(Exception):
    """Send no reply, and go on serving the connection."""


class HangUpError(Exception):
    """Close the connection instead of replying. The message is the reason, for the log."""
