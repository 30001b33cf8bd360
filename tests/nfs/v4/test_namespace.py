"""Several exports in one tree of names."""

from contextlib import asynccontextmanager

import pytest

from tests.targets.helpers import put
from ulps.nfs.errors import Status
from ulps.nfs.export import Export, Grant
from ulps.nfs.model import FileType
from ulps.nfs.server import open_nfs_server
from ulps.nfs.v4.wire import operations as ops
from ulps.nfs.v4.wire.basics import ANONYMOUS, CURRENT
from ulps.nfs.v4.wire.state import BOTH, READING, WRITING, Claim, LockType
from ulps.targets.addresses import resolve_listening
from ulps.targets.dispatching import Handlers
from ulps.targets.files.tree import open_directory
from ulps.targets.listening import open_listeners

from .asking import ask, entries, listing, reading, setting, writing
from .speaking import NO_ATTRIBUTES, connect, locking, opening, walk

ROOT = walk()


@asynccontextmanager
async def speaking_to(exports):
    addresses = await resolve_listening(["127.0.0.1:0"], ())
    async with open_nfs_server(exports) as server:
        handlers = Handlers(server.serve_stream, server.serve_rdma, server.serve_stream)
        async with (
            open_listeners(addresses, ["tcp"], handlers) as ends,
            connect(str(ends[0].address)) as speaker,
        ):
            speaker.server = server
            yield await speaker.begin()


@pytest.fixture
async def exports(bench, tmp_path):
    """Makes an export of each path. Each holds a file named as its place among the arguments."""
    trees = []
    for number in range(3):
        directory = put(tmp_path / str(number) / str(number), b"data").parent
        trees.append((await bench.hold(open_directory(directory, bench.state_dir)))[0])

    def make(*paths, denied=()):
        grants = [None if path in denied else Grant(root_squash=False) for path in paths]
        return [
            Export(path, tree, lambda _, grant=grant: grant)
            for path, tree, grant in zip(paths, trees, grants, strict=False)
        ]

    return make


async def check_way_down_and_up(speaker, *names):
    handles = [await speaker.handle(*names[:depth]) for depth in range(len(names) + 1)]
    for parent, name, child in zip(handles, names, handles[1:], strict=False):
        assert await speaker.ok((ops.PUTFH, child), ops.LOOKUPP, ops.GETFH) == parent, name
    assert await speaker.status(*ROOT, ops.LOOKUPP) == Status.NOENT


async def test_directories_lead_to_the_exports(exports):
    async with speaking_to(exports(b"/srv/a", b"/srv/b", b"/c")) as speaker:
        assert (await entries(speaker, ROOT, size=60)).keys() == {b"srv", b"c"}
        assert (await entries(speaker, walk(b"srv", b"b"))).keys() == {b"1"}
        await check_way_down_and_up(speaker, b"srv", b"b")
        places = ROOT, walk(b"srv"), walk(b"srv", b"a"), walk(b"srv", b"b"), walk(b"c")
        fsids = [await ask(speaker, place, "fsid") for place in places]
        assert (fsids[0], len(set(fsids))) == (fsids[1], 4)
        covered = await ask(speaker, walk(b"c"), "mounted_on_fileid")
        assert covered != await ask(speaker, walk(b"c"), "fileid")
        plain = await entries(speaker, ROOT, "mounted_on_fileid")
        full = await entries(speaker, ROOT, "mounted_on_fileid", "fsid")
        assert plain[b"c"] == {"mounted_on_fileid": covered}
        assert full[b"c"] == {"mounted_on_fileid": covered, "fsid": fsids[4]}


async def test_the_way_is_read_only_and_nothing_crosses_exports(exports):
    async with speaking_to(exports(b"/a", b"/b")) as speaker:
        mkdir = ops.CREATE, ((FileType.DIRECTORY, None), b"new", NO_ATTRIBUTES)
        for step in (mkdir, (ops.REMOVE, b"a"), setting(mode=0o777)):
            assert await speaker.status(*ROOT, step) == Status.ROFS
        copy = ops.COPY, (ANONYMOUS, ANONYMOUS, 0, 0, 0, True, True, [])
        for source, target, step in [
            (walk(b"a"), walk(b"b"), (ops.RENAME, (b"0", b"new"))),
            (walk(b"a", b"0"), walk(b"b"), (ops.LINK, b"new")),
            (walk(b"a", b"0"), walk(b"b", b"1"), copy),
        ]:
            assert await speaker.status(*source, ops.SAVEFH, *target, step) == Status.XDEV


@pytest.mark.parametrize("way", ["missing", "a file", "a directory", "complete"])
async def test_an_export_inside_another(exports, tmp_path, way):
    if way != "missing":
        put(tmp_path / {"a file": "0/x", "a directory": "0/x/own", "complete": "0/x/y/own"}[way])
    async with speaking_to(exports(b"/", b"/x/y")) as speaker:
        assert await ask(speaker, walk(b"0"), "size") == 4
        assert (await entries(speaker, walk(b"x", b"y"))).keys() == {b"1"}
        await check_way_down_and_up(speaker, b"x", b"y")
        found = await entries(speaker, walk(b"x"), "filehandle")
        assert found.pop(b"y") == {"filehandle": await speaker.handle(b"x", b"y")}
        assert list(found) == ([b"own"] if way == "a directory" else [])
        one_by_one = await entries(speaker, ROOT, "type", size=60)
        assert one_by_one == {b"0": {"type": FileType.REGULAR}, b"x": {"type": FileType.DIRECTORY}}


async def test_a_client_sees_only_what_it_may_use(exports):
    offered = exports(b"/outer", b"/outer/inner", b"/secret/x", denied=(b"/outer", b"/secret/x"))
    async with speaking_to(offered) as speaker:
        assert (await entries(speaker, ROOT)).keys() == {b"outer"}
        assert (await entries(speaker, walk(b"outer"))).keys() == {b"inner"}
        await check_way_down_and_up(speaker, b"outer", b"inner")
        assert await speaker.status(*walk(b"secret")) == Status.NOENT
        assert await speaker.status(*walk(b"outer", b"0")) == Status.NOENT
        assert await speaker.status((ops.PUTFH, offered[0].tree.root)) == Status.ACCES


async def test_a_reload_shows_at_once(exports):
    async with speaking_to(exports(b"/kept/a", b"/old/b")) as speaker:
        kept, old = await speaker.handle(b"kept"), await speaker.handle(b"old")
        # Clients hold these across restarts and upgrades.
        assert kept.hex() == "0070736575646f016493dc325c0e7c5a37fe5d4dd8a381e3"
        changes = [await ask(speaker, place, "change") for place in (ROOT, walk(b"kept"))]
        speaker.server.offer(exports(b"/kept/a", b"/new/b"))
        assert (await entries(speaker, ROOT)).keys() == {b"kept", b"new"}
        assert await ask(speaker, ROOT, "change") != changes[0]
        assert await ask(speaker, [(ops.PUTFH, kept)], "change") == changes[1]
        assert await speaker.status((ops.PUTFH, old), listing()) == Status.STALE


async def test_a_reload_changes_the_directory_that_an_export_lies_in(exports):
    async with speaking_to(exports(b"/")) as speaker:
        seen = {await ask(speaker, ROOT, "change")}
        for inner in (b"/x", b"/y"):
            speaker.server.offer(exports(b"/", inner))
            seen.add(await ask(speaker, ROOT, "change"))
        assert len(seen) == 3
        removal = await speaker.ok(*ROOT, (ops.REMOVE, b"0"))
        assert removal.before in seen
        assert removal.after == await ask(speaker, ROOT, "change")


async def test_locks_and_shares_bind_every_export_of_a_file(bench, exports, tmp_path):
    inner = put(tmp_path / "0" / "sub" / "file").parent
    part, _ = await bench.hold(open_directory(inner, bench.state_dir))
    [outer] = exports(b"/whole")
    offered = [outer, Export(b"/part", part, outer.grant)]
    async with speaking_to(offered) as speaker:
        one, other = walk(b"whole", b"sub"), walk(b"part")
        await speaker.ok(*one, opening(b"file", BOTH, READING), locking(CURRENT))
        assert await speaker.status(*other, opening(b"file", READING)) == Status.SHARE_DENIED
        assert await speaker.status(*walk(b"part", b"file"), reading(0, 1)) == Status.LOCKED
        rival = locking(CURRENT, owner=b"rival")
        assert await speaker.status(*other, opening(b"file", WRITING), rival) == Status.DENIED
        await speaker.ok(*walk(b"whole"), opening(b"0"), rival)


@pytest.mark.parametrize("status", [Status.STALE, Status.ACCES])
async def test_a_client_that_loses_an_export_can_only_let_go(exports, status):
    async with speaking_to(exports(b"/a", b"/b")) as speaker:
        at = ops.PUTFH, await speaker.handle(b"b", b"1")
        opened = (await speaker.ok(at, opening((Claim.HANDLE, None)))).state
        held = await speaker.ok(at, locking(opened))
        gone = exports(b"/a") if status == Status.STALE else exports(b"/a", b"/b", denied=[b"/b"])
        speaker.server.offer(gone)
        for step in (reading(0, 1, held), writing(b"x", state=held), locking(opened), ops.LOOKUPP):
            assert await speaker.status(at, step) == status
        await speaker.ok(
            at, (ops.LOCKU, (LockType.WRITE, 0, held, 0, 10)), (ops.CLOSE, (0, opened))
        )
        assert await speaker.status(at) == status
