import json
import os
import random

import pytest

from tests.commands.running import complaint, output, run_beside

ODD_NAME = os.fsdecode(b"odd\x1b[2J\n\xff")


@pytest.fixture(autouse=True)
def files(export, monkeypatch):
    monkeypatch.setenv("TZ", "UTC")
    (export / ".hidden").mkdir()
    (export / ODD_NAME).touch()
    (export / "link").symlink_to("file")
    (export / "file").write_bytes(b"hello")
    (export / "file").chmod(0o640)
    os.utime(export / "file", ns=(1, 86_400_000_000_005))


async def test_ls(served):
    lines = output(await run_beside("ls", served.url)).splitlines()
    assert lines == [".hidden", "file", "link", r"odd\x1b[2J\n\xff"]
    assert output(await run_beside("ls", served.url_of("file"))) == "file\n"
    assert output(await run_beside("ls", "-l", served.url_of(".hidden"))) == ""


async def test_ls_long(served):
    _, file, link, _ = output(await run_beside("ls", "-l", served.url)).splitlines()
    owner = f"{os.geteuid()} {os.getegid()}"
    assert " ".join(file.split()) == f"-rw-r----- 1 {owner} 5 1970-01-02 00:00 file"
    assert link.endswith(" link -> file")
    assert file.index(":") == link.index(":")


async def test_json(served):
    hidden, file, link, odd = json.loads(output(await run_beside("ls", "--json", served.url)))
    status = (served.path / "file").stat()
    assert file == {
        "name": "file",
        "type": "file",
        "size": 5,
        "mode": 0o640,
        "nlink": 1,
        "uid": status.st_uid,
        "gid": status.st_gid,
        "inode": status.st_ino,
        "atime_ns": 1,
        "mtime_ns": 86_400_000_000_005,
        "ctime_ns": status.st_ctime_ns,
        "target": None,
    }
    assert (hidden["type"], link["type"], link["target"]) == ("directory", "symlink", "file")
    assert odd["name"] == ODD_NAME
    assert json.loads(output(await run_beside("stat", "--json", served.url_of("file")))) == file


async def test_stat(served):
    text = output(await run_beside("stat", served.url_of("file")))
    assert "Mode:     0640 -rw-r-----\n" in text
    assert "Modified: 1970-01-02 00:00:00.000000005 +0000\n" in text
    assert "link -> file" in output(await run_beside("stat", served.url_of("link")))


async def test_cat(served):
    data = random.Random(0).randbytes((9 << 20) + 1)
    (served.path / "big").write_bytes(data)
    done = await run_beside("cat", served.url_of("link"), served.url_of("big"), text=False)
    assert output(done) == b"hello" + data
    assert "Is a directory" in complaint(await run_beside("cat", served.url))
