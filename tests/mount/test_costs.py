"""How much everyday work asks of the server."""

import os
import time
from collections import Counter

import trio

from tests.api.servers import Wrapper, serving
from tests.mount.mounts import mounted, opened

FILES = 20


class Counting(Wrapper):
    def __init__(self, tree):
        super().__init__(tree)
        self.counts = Counter()

    def __getattr__(self, name):
        found = getattr(self.tree, name)
        if not callable(found) or name == "identity":
            return found

        def counted(*arguments, **keywords):
            self.counts[name] += 1
            return found(*arguments, **keywords)

        return counted


async def test_unpacking_a_file_takes_four_calls(tmp_path, mount_point):
    export = tmp_path / "export"
    export.mkdir()

    def unpack(name):
        with opened(mount_point / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as f:
            os.write(f, b"data")
            os.utime(f, (1, 2))

    def work():
        with mounted(server.url, mount_point):
            for number in range(1000):  # until a time has shown its last digit
                (mount_point / f"d{number}").mkdir()
                if (export / f"d{number}").stat().st_ctime_ns % 10:
                    break
            server.counts.clear()
            for number in range(FILES):
                unpack(str(number))
            counts = server.counts.copy()
            with opened(mount_point / "fresh", os.O_CREAT | os.O_EXCL) as f:
                return counts, os.fstat(f)

    async with serving(Counting, export, "tcp+4.2") as server:
        start = time.time()
        counts, fresh = await trio.to_thread.run_sync(work)
    late = counts.pop("commit", 0)  # after a write that waited in vain for its `utime`
    # Each change is preceded by a look at what it changes, in the same call.
    assert counts.pop("getattr") == 3 * FILES + 2 * late
    assert counts == dict.fromkeys(["lookup", "create", "write", "setattr"], FILES)
    assert late < FILES
    assert start - 2 < fresh.st_atime <= time.time()
    assert start - 2 < fresh.st_mtime <= time.time()
