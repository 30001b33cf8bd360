"""Capturing a private network's loopback, and asking tshark about it."""

import json
import signal
import socket
import subprocess
from contextlib import contextmanager

from tests.support.commands import background, end, run, wait_until

DISCARD_PORT = 9


class Capture:
    def __init__(self, path):
        self.path = path

    def tshark(self, *options):
        # Without the preference, a random port that some protocol has registered hides MPA.
        heuristics = "tcp.try_heuristic_first:TRUE"
        reordering = "tcp.reassemble_out_of_order:TRUE"
        command = ["tshark", "-n", "-2", "-r", self.path, "-o", heuristics, "-o", reordering]
        return run(*command, *options).stdout

    def frames(self, *fields):
        """For each frame, a dictionary of those of the fields that it has, as lists of text."""
        output = self.tshark("-T", "json", *(f"-e{field}" for field in fields))
        return [frame["_source"]["layers"] for frame in json.loads(output)]

    def mark(self, text):
        """Send a datagram until it shows in the file: all that went before is there too."""

        def recorded():
            with socket.socket(type=socket.SOCK_DGRAM) as sender:
                sender.sendto(text, ("127.0.0.1", DISCARD_PORT))
            return text in self.path.read_bytes()

        wait_until(recorded, "dumpcap")


@contextmanager
def capturing(path):
    capture = Capture(path)
    command = ["dumpcap", "-q", "-i", "lo", "-B", 64, "-P", "-w", "-"]
    with path.open("wb") as file, background(*command, stdout=file, stderr=subprocess.PIPE) as tap:
        capture.mark(b"the capture has begun")
        yield capture
        capture.mark(b"the capture has ended")
        end(tap, signal.SIGINT)
