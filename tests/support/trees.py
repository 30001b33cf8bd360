"""A tree of awkward files, and a way to see that it arrived whole."""

import hashlib
import os
import random

KIB = 1 << 10
MIB = 1 << 20
# RPC-over-RDMA sends up to 4 KiB inline, headers included; 1 KiB is the floor (RFC 8166, 3.3.3).
NEAR_INLINE_LIMITS = [*range(KIB - 300, KIB + 8, 7), *range(4 * KIB - 300, 4 * KIB + 8)]
BULK = [64 * KIB - 1, 64 * KIB + 1, MIB - 1, MIB, MIB + 1, 3 * MIB + 3, 20 * MIB]
SIZES = [*range(10), *NEAR_INLINE_LIMITS, *BULK]


def make_tree(root, sizes=SIZES, long_names=200):
    """The long names need several large replies to list; the symlink is the longest allowed."""
    generator = random.Random(8166)
    for directory in ("sizes", "listing", "a/b/empty"):
        (root / directory).mkdir(parents=True)
    for size in sizes:
        (root / "sizes" / str(size)).write_bytes(generator.randbytes(size))
    for number in range(long_names):
        (root / "listing" / f"{number}-".ljust(255 - number % 4, "n")).touch()
    (root / "a/b/café ?%+: 名").write_text("an awkward name\n")
    (root / "a/short").symlink_to("b/empty")
    (root / "a/long").symlink_to("far/" * 1023 + "end")
    return root


def describe(root):
    """Each path under `root` and what it holds, to compare with ==."""
    found = {}
    for path in root.rglob("*"):
        if path.is_symlink():
            content = ("symlink", os.readlink(path))
        elif path.is_dir():
            content = ("directory",)
        else:
            content = ("file", hashlib.sha256(path.read_bytes()).hexdigest())
        found[str(path.relative_to(root))] = content
    return found
