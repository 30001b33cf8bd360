"""An access pattern that both our client and `qemu-img bench` can follow."""

from dataclasses import dataclass

BLOCK = 4096
MIB = 1 << 20
FILL = 0xA5  # the byte that writes store


@dataclass(frozen=True)
class Pattern:
    size: int
    depth: int
    stride: int
    per_mib: int  # requests for each MiB of the file
    write: bool = False

    @property
    def unit(self):
        return "MB/s" if self.size >= MIB else "requests/s"

    def count(self, file_size):
        return self.per_mib * file_size // MIB

    def figure(self, file_size, seconds):
        rate = self.count(file_size) / seconds
        return rate * self.size / 1e6 if self.unit == "MB/s" else rate


def stamp(offset):
    """Each block of the source file begins with its own offset."""
    return offset.to_bytes(8)
