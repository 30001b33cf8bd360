"""How much state clients may keep on the server."""

from ....rpc.messages import MAX_MESSAGE
from ....rpc.service import MAX_CALLS

DEFAULT_LEASE, MAX_LEASE = 90, 3600
COURTESY = 24 * 3600.0
"""Seconds for which a lapsed client keeps the locks that nobody else has asked for."""

MAX_CLIENTS = 8192
MAX_CLIENTS_PER_HOST = 4096
MAX_SESSIONS = 8
"""Per client, as are the next two."""
MAX_STATES = 32768
MAX_RANGES = 8192
MAX_TOTAL_STATES = 262144
"""Opens, lock owners and locked ranges, of all clients together."""
MAX_TOTAL_SLOTS = 32768
"""Beyond this, a new session gets `FEW_SLOTS`."""

MAX_SLOTS, FEW_SLOTS = MAX_CALLS, 2
MAX_REQUEST = MAX_RESPONSE = MAX_MESSAGE
MAX_CACHED = 4096
MIN_MESSAGE = 128
"""Room for the headers and a SEQUENCE."""
