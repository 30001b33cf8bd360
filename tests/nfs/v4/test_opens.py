"""OPEN, its shares, and the state IDs that it gives."""

import errno
import os
import stat

import pytest

from tests.api.servers import Wrapper, serving
from tests.nfs.v4.speaking import ME, NO_ATTRIBUTES, connect, opening, walk
from tests.support.commands import Server
from tests.support.transports import address_of
from ulps.nfs.errors import Status
from ulps.nfs.model import Stability
from ulps.nfs.v4.wire import operations as ops
from ulps.nfs.v4.wire import state
from ulps.nfs.v4.wire.attributes import SERVER_TIME, Attribute, mask_of, pack
from ulps.nfs.v4.wire.basics import ANONYMOUS, BYPASS, CURRENT, INVALID, StateId
from ulps.nfs.v4.wire.state import BOTH, READING, WRITING, Claim, CreateHow, NoDelegation

ROOT = ops.PUTROOTFH
SIZE_AND_MODE = mask_of(Attribute.SIZE, Attribute.MODE)
READ_ONLY = pack(Attribute.MODE.bit, [0o444])
TRUNCATING = CreateHow.UNCHECKED, pack(SIZE_AND_MODE, [0, 0o600])
CREATIONS = {
    "unchecked": (CreateHow.UNCHECKED, READ_ONLY),
    "guarded": (CreateHow.GUARDED, READ_ONLY),
    "exclusive": (CreateHow.EXCLUSIVE_4_1, (b"verifier", READ_ONLY)),
}


@pytest.fixture(autouse=True)
def file(export):
    (export / "file").write_bytes(b"precious")
    (export / "file").chmod(0o644)
    return export / "file"


def writing(state_id, data=b"P"):
    return ops.WRITE, (state_id, 0, Stability.UNSTABLE, memoryview(data))


def reading(state_id):
    return ops.READ, (state_id, 0, 100)


def closing(state_id):
    return ops.CLOSE, (0, state_id)


@pytest.mark.parametrize("create", CREATIONS.values(), ids=CREATIONS)
async def test_only_its_creator_opens_a_read_only_file_for_writing(export, create):
    with Server(export, ordinary_user=True, devices=["tcp"]) as server:
        async with connect(server.address) as speaker:
            await speaker.begin()
            step = opening(b"new", create=create)
            await speaker.ok(ROOT, step, writing(CURRENT, b"data"), closing(CURRENT))
            assert await speaker.status(ROOT, opening(b"new", WRITING)) == Status.ACCES
            by_handle = opening((Claim.HANDLE, None), WRITING)
            assert await speaker.status(*walk(b"new"), by_handle) == Status.ACCES
            assert await speaker.status(ROOT, opening(b"new", READING, create=TRUNCATING)) == (
                Status.ACCES
            )
            assert await speaker.status(ROOT, opening(b"new", READING)) == Status.OK
    assert (export / "new").read_bytes() == b"data"
    assert stat.S_IMODE((export / "new").stat().st_mode) == 0o444


async def test_unchecked_create_only_truncates_an_existing_file(speaker, file):
    other_size = CreateHow.UNCHECKED, pack(SIZE_AND_MODE, [3, 0o600])
    opened = await speaker.ok(ROOT, opening(b"file", create=other_size))
    assert (opened.attributes_set, file.read_bytes()) == (0, b"precious")
    assert opened.directory.before == opened.directory.after != 0
    opened = await speaker.ok(ROOT, opening(b"file", create=TRUNCATING))
    assert (opened.attributes_set, file.read_bytes()) == (Attribute.SIZE.bit, b"")
    assert stat.S_IMODE(file.stat().st_mode) == 0o644
    opened = await speaker.ok(ROOT, opening(b"new", create=TRUNCATING))
    assert opened.attributes_set == SIZE_AND_MODE
    assert opened.directory.before != opened.directory.after


@pytest.mark.parametrize("how", ["guarded", "exclusive"])
async def test_other_creates_refuse_an_existing_file(speaker, how):
    assert await speaker.status(ROOT, opening(b"file", create=CREATIONS[how])) == Status.EXIST


async def test_an_exclusive_create_can_be_retried_after_a_restart(bench, speaker):
    step = opening(b"new", create=(CreateHow.EXCLUSIVE, b"verifier"))
    _, opened, handle = await speaker.each(ROOT, step, ops.GETFH)
    assert opened.attributes_set == mask_of(Attribute.TIME_ACCESS, Attribute.TIME_MODIFY)
    await bench.serve()
    speaker = await bench.client(speaker.name)
    assert await speaker.ok(ROOT, step, ops.GETFH) == handle
    other = opening(b"new", create=(CreateHow.EXCLUSIVE, b"another!"))
    assert await speaker.status(ROOT, other) == Status.EXIST


async def test_knowing_a_verifier_opens_nothing(speaker, export):
    export.chmod(0o777)
    step = opening(b"new", create=(CreateHow.EXCLUSIVE, b"verifier"))
    await speaker.ok(ROOT, step, who=ME._replace(uid=1001))
    expected = Status.ACCES if ME.uid == 0 else Status.OK  # only root tells its callers apart
    assert await speaker.status(ROOT, step, who=ME._replace(uid=1002)) == expected


async def test_bad_opens_draw_the_standard_errors(speaker, export):
    (export / "folder").mkdir()
    (export / "link").symlink_to("folder")
    os.mkfifo(export / "fifo")
    timed = b"verifier", pack(Attribute.TIME_MODIFY_SET.bit, [(SERVER_TIME, None)])
    by_handle = Claim.HANDLE, None
    for path, step, status in [
        ([], opening(b"missing"), Status.NOENT),
        ([], opening(b""), Status.INVAL),
        ([], opening(b".."), Status.BADNAME),
        ([], opening(b"n" * 256, create=TRUNCATING), Status.NAMETOOLONG),
        ([], opening(b"folder", create=TRUNCATING), Status.ISDIR),
        ([], opening(b"link"), Status.SYMLINK),
        ([], opening(b"fifo"), Status.SYMLINK),
        ([b"fifo"], opening(by_handle), Status.WRONG_TYPE),
        ([b"link"], opening(b"name"), Status.SYMLINK),
        ([b"file"], opening(b"name"), Status.NOTDIR),
        ([b"file"], opening(by_handle, create=TRUNCATING), Status.INVAL),
        ([], opening(b"file", 0), Status.INVAL),
        ([], opening(b"file", 5), Status.INVAL),
        ([], opening(b"file", BOTH | 0x600), Status.INVAL),
        ([], opening(b"file", BOTH, 4), Status.INVAL),
        ([], opening(b"new", create=(CreateHow.EXCLUSIVE_4_1, timed)), Status.INVAL),
        ([], opening((Claim.DELEGATE_PREVIOUS, b"file")), Status.NOTSUPP),
        ([b"file"], opening((Claim.DELEGATE_CURRENT_HANDLE, ANONYMOUS)), Status.BAD_STATEID),
    ]:
        assert await speaker.status(*walk(*path), step) == status, step
    assert await speaker.status(opening(b"file")) == Status.NOFILEHANDLE
    assert not (export / "new").exists()


async def test_a_read_only_export_opens_files_for_reading_only(bench):
    await bench.serve(read_only=True)
    speaker, plain = await bench.client(), (CreateHow.UNCHECKED, NO_ATTRIBUTES)
    for step, status in [
        (opening(b"file", READING, create=plain), Status.OK),
        (opening(b"file", WRITING), Status.ROFS),
        (opening(b"file", READING, create=TRUNCATING), Status.ROFS),
        (opening(b"new", READING, create=plain), Status.ROFS),
    ]:
        assert await speaker.status(ROOT, step) == status


@pytest.mark.parametrize(
    ("want", "answer"),
    [
        (0, (state.Delegation.NONE, None)),
        (0x300, (state.Delegation.NONE_BECAUSE, (NoDelegation.NOT_FOR_THIS_TYPE, None))),
        (0x400, (state.Delegation.NONE_BECAUSE, (NoDelegation.NOT_WANTED, None))),
        (0x500, (state.Delegation.NONE_BECAUSE, (NoDelegation.CANCELLED, None))),
    ],
)
async def test_delegations_are_declined(speaker, want, answer):
    assert (await speaker.ok(ROOT, opening(b"file", READING | want))).delegation == answer


async def test_shares_exclude_each_other_until_closed(bench, speaker, file):
    rival = await bench.client()
    at, held = await speaker.open(b"file", READING, WRITING)
    for step in (
        opening(b"file", WRITING),
        opening(b"file", READING, READING),
        opening(b"file", READING, create=TRUNCATING),
    ):
        assert await rival.status(ROOT, step) == Status.SHARE_DENIED
        assert await speaker.status(ROOT, step) == Status.SHARE_DENIED
    for special in (ANONYMOUS, BYPASS):
        assert await rival.status(at, writing(special)) == Status.LOCKED
    assert (await rival.ok(at, reading(ANONYMOUS))).data == file.read_bytes() == b"precious"
    assert await speaker.ok(at, closing(held)) == INVALID
    assert await rival.status(ROOT, opening(b"file", WRITING)) == Status.OK


async def test_an_open_that_cannot_truncate_holds_no_shares(export):
    class Failing(Wrapper):
        async def setattr(self, *_):
            raise OSError(errno.EIO, "broken")

    async with serving(Failing, export, "tcp") as tree, connect(address_of(tree.url)) as speaker:
        await speaker.begin()
        failing = opening(b"file", BOTH, WRITING, create=TRUNCATING)
        assert await speaker.status(ROOT, failing) == Status.IO
        at, held = await speaker.open(b"file", READING)
        assert await speaker.status(ROOT, failing) == Status.IO
        assert await speaker.status(at, writing(held)) == Status.OPENMODE
        assert await speaker.status(at, writing(ANONYMOUS)) == Status.OK


async def test_an_owner_has_one_open_that_grows_and_shrinks(speaker):
    at, first = await speaker.open(b"file", READING)
    assert await speaker.status(at, writing(first)) == Status.OPENMODE
    assert await speaker.status(at, (ops.OPEN_DOWNGRADE, (first, 0, BOTH, 0))) == Status.INVAL
    _, second = await speaker.open(b"file", WRITING)
    assert (first.sequence, second) == (1, StateId(2, first.other))
    assert await speaker.status(at, writing(first)) == Status.OLD_STATEID
    assert await speaker.status(at, writing(StateId(0, first.other))) == Status.OK
    third = await speaker.ok(at, (ops.OPEN_DOWNGRADE, (second, 0, READING, 0)))
    assert await speaker.status(at, writing(third)) == Status.OPENMODE


async def test_stale_and_forged_state_ids_are_refused(bench, speaker, export):
    (export / "other").touch()
    at, held = await speaker.open(b"file")
    _, of_other_file = await speaker.open(b"other")
    _, of_other_client = await (await bench.client()).open(b"file")
    _, closed = await speaker.open(b"file", owner=b"second")
    await speaker.ok(at, closing(closed))
    unknown = [closed, of_other_client, StateId(1, b"x" * 12), StateId(2, held.other), INVALID]
    for bad in [*unknown, of_other_file, CURRENT, StateId(2, bytes(12)), StateId(0, BYPASS.other)]:
        for step in (reading(bad), writing(bad), closing(bad)):
            assert await speaker.status(at, step) == Status.BAD_STATEID
    assert await speaker.status(at, closing(ANONYMOUS)) == Status.BAD_STATEID
    verdicts = await speaker.ok((ops.TEST_STATEID, [held, *unknown]))
    assert verdicts == [Status.OK] + [Status.BAD_STATEID] * len(unknown)
    await bench.serve()
    speaker = await bench.client(speaker.name)
    assert await speaker.status(at, reading(held)) == Status.BAD_STATEID


async def test_the_current_state_id_follows_the_current_file(speaker):
    step = opening(b"file")
    assert await speaker.status(ROOT, step, *walk(b"file"), closing(CURRENT)) == Status.BAD_STATEID
    await speaker.ok(ROOT, step, ops.SAVEFH, ROOT, ops.RESTOREFH, closing(CURRENT))
    # A second OPEN outdates the saved ID, which then serves I/O but no CLOSE.
    outdated = ROOT, step, ops.SAVEFH, ROOT, step, ops.RESTOREFH
    assert await speaker.status(*outdated, reading(CURRENT)) == Status.OK
    assert await speaker.status(*outdated, closing(CURRENT)) == Status.OLD_STATEID
