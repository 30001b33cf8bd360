"""`discover`, `ls`, `stat`, `cat` and `cp` with disk URLs."""

import json
import os
import random

import pytest

from tests.commands.running import complaint, output, run_beside
from tests.commands.volatile import VolatileStore
from tests.support.commands import run_ulps
from tests.support.targets import Target
from tests.support.trees import MIB

SIZES = 3 * MIB, 2 * MIB
OLD = [random.Random(size).randbytes(size) for size in SIZES]
SECRET = "ab#c d&e%f@12345"


def ulps(*arguments, **options):
    return run_ulps(*arguments, check=False, **options)


def cut(url, parts):
    """`url` without the last `parts` of its path."""
    path, mark, query = url.partition("?")
    return path.rsplit("/", parts)[0] + mark + query


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("lun") / "image" for _ in OLD]
    for path, data in zip(paths, OLD, strict=True):
        path.write_bytes(data)
    return paths


@pytest.fixture(scope="module")
def running(images):
    with Target(*images, "--block-size", 4096) as target:
        yield target


@pytest.fixture
def urls(running, images, transport):
    for path, data in zip(images, OLD, strict=True):
        with path.open("r+b") as image:
            image.write(data)
    return [running.url(transport, lun) for lun in (0, 1)]


def test_discover_prints_each_lun(urls):
    assert output(ulps("discover", cut(urls[0], 2))).split() == urls


def test_bare_host_is_discovered_over_tcp(running):
    assert json.loads(output(ulps("discover", "--json", running.address))) == [
        {"url": running.url("tcp", lun), "type": "lun", "target": running.iqn, "lun": lun}
        for lun in (0, 1)
    ]


def test_ls_goes_down_one_level(urls):
    assert output(ulps("ls", cut(urls[0], 2))).split() == [cut(urls[0], 1)]
    assert output(ulps("ls", cut(urls[0], 1))).split() == urls
    assert output(ulps("ls", "-l", urls[1])).split() == [str(SIZES[1]), "4096", "rw", urls[1]]


def test_stat(urls):
    listed = json.loads(output(ulps("ls", "--json", cut(urls[0], 1))))
    assert [(lun["size"], lun["block_size"], lun["read_only"]) for lun in listed] == [
        (size, 4096, False) for size in SIZES
    ]
    assert json.loads(output(ulps("stat", "--json", urls[1]))) == listed[1]
    assert listed[1]["serial"] in output(ulps("stat", urls[1]))
    assert "LUN" in complaint(ulps("stat", cut(urls[0], 1)))


def test_cat(urls):
    assert output(ulps("cat", *urls, text=False)) == b"".join(OLD)


def test_cp_to_a_lun_and_back(urls, images, tmp_path):
    data = random.Random(0).randbytes(2 * MIB + 77)
    (tmp_path / "new").write_bytes(data)
    output(ulps("cp", tmp_path / "new", urls[0]))
    assert images[0].read_bytes() == data + OLD[0][len(data) :]
    output(ulps("cp", urls[0], tmp_path))
    assert (tmp_path / "0").read_bytes() == images[0].read_bytes()


def test_cp_between_luns(urls, images):
    assert "nothing was written" in complaint(ulps("cp", *urls))
    output(ulps("cp", *reversed(urls)))
    assert [image.read_bytes() for image in images] == [OLD[1] + OLD[0][SIZES[1] :], OLD[1]]


def test_cp_through_nfs(urls, images, server, transport):
    output(ulps("cp", urls[1], server.url(transport, "copy")))
    output(ulps("cp", server.url(transport, "copy"), urls[0]))
    assert images[0].read_bytes().startswith(OLD[1])


def test_cp_refuses_what_does_not_fit(urls, images, tmp_path):
    (tmp_path / "large").write_bytes(bytes(SIZES[1] + 1))
    assert "2,097,153, so nothing" in complaint(ulps("cp", tmp_path / "large", urls[1]))
    assert "Is a directory" in complaint(ulps("cp", "-r", tmp_path, urls[1]))
    assert images[1].read_bytes() == OLD[1]
    piped = ulps("cp", "/dev/stdin", urls[1], input="x" * (SIZES[1] + 1))
    assert "part of it has been written" in complaint(piped)


async def test_cp_flushes_and_honours_read_only(nursery, transport):
    store, locked = VolatileStore(MIB), VolatileStore(MIB)
    locked.read_only = True
    output(await run_beside("cp", "/dev/stdin", await store.serve(nursery, transport), input="new"))
    assert store.stable.startswith(b"new\0")
    done = await run_beside("cp", "/dev/null", await locked.serve(nursery, transport))
    assert "read-only" in complaint(done)


def test_secret_logs_in_and_is_never_printed(tmp_path, transport):
    chap = {"ULPS_CHAP_SECRET": SECRET}
    with Target(tmp_path / "image", "--size", MIB, "--chap-user", "alice", env=chap) as target:
        url = target.url(transport, account=f"alice%{SECRET}")
        [printed] = output(ulps("discover", cut(url, 2))).splitlines()
        assert printed == target.url(transport, account="alice")
        assert output(ulps("ls", printed, env=os.environ | chap)).split() == [printed]
        assert "12345" not in output(ulps("stat", url))
        assert "1234" not in complaint(ulps("cat", url.replace("12345", "12346")))


@pytest.mark.parametrize(
    "arguments",
    [
        ["ls", "one", "iser://me%{}@127.0.0.1/iqn.a/0"],
        ["iser://me%{}@127.0.0.1/iqn.a/0"],
        ["ls", "iscsi:/me%{}@127.0.0.1/iqn.a/0"],
        ["cp", "iscsi:me:{}@127.0.0.1/iqn.a/0", "."],
        ["cat", "isci://me%{}@127.0.0.1:bad/iqn.a/0"],
        ["stat", "iscsi://me%{}@127.0.0.1:bad/iqn.a/0"],
        ["discover", "me%{}@127.0.0.1:bad"],
        ["ls", "one", "iscsi://127.0.0.1/iqn.a/0?target_secret={}"],
        ["mount", "iscsi://127.0.0.1:1/iqn.a/0", ".", "-o", "target_secret=a,{}"],
        ["serve", "iscsi://me%{}@127.0.0.1/iqn.a/0"],
    ],
    ids=" ".join,
)
def test_misuse_shows_no_secret(arguments, tmp_path):
    words = [word.format("hush/'  \\\"?@hush") for word in arguments]
    done = ulps("-vv", *words, cwd=tmp_path)
    assert done.returncode in (1, 2)
    assert "internal error" not in done.stderr
    assert "hush" not in done.stdout + done.stderr
