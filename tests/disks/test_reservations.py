"""Persistent reservations: fencing, unit attentions, and life across a restart."""

import struct

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.disks.driving import CONFLICT, Host, SlowStore, device_of, refusal, unit_of

REGISTER, RESERVE, RELEASE, CLEAR, PREEMPT, PREEMPT_AND_ABORT = range(6)
READ_KEYS, READ_RESERVATION, REPORT_CAPABILITIES, READ_FULL_STATUS = range(4)
WRITE_EXCLUSIVE, REGISTRANTS_ONLY, ALL_REGISTRANTS = 1, 5, 7
BLOCK = b"x" * 512


async def start(file=None, store=None):
    device = device_of(unit_of(store or SlowStore(512), reservations_file=file))
    return [await Host.ready(device, name) for name in "abc"]


async def reserved(kind, file=None, store=None):
    """Hosts with the keys 1, 2 and 3, of which the first has reserved."""
    hosts = await start(file, store)
    for key, host in enumerate(hosts, 1):
        await host.reserve_out(REGISTER, action_key=key, persists=file is not None)
    await hosts[0].reserve_out(RESERVE, kind, key=1)
    return hosts


async def keys(host):
    return [key for (key,) in struct.iter_unpack(">Q", (await host.reserve_in(READ_KEYS))[8:])]


async def test_a_reservation_outlives_the_unit(tmp_path):
    file = tmp_path / "new" / "reservations"
    await reserved(WRITE_EXCLUSIVE, file)
    a, b, _ = await start(file)
    assert await keys(b) == [1, 2, 3]
    assert (await b.reserve_in(REPORT_CAPABILITIES))[3] & 1
    assert await refusal(b.write(0, BLOCK)) == CONFLICT
    await a.write(0, BLOCK)


async def test_the_last_registration_decides_what_persists(tmp_path):
    a, _, _ = await reserved(WRITE_EXCLUSIVE, tmp_path / "reservations")
    await a.reserve_out(REGISTER, key=1, action_key=9)
    assert await keys(a) == [9, 2, 3]
    assert await keys((await start(tmp_path / "reservations"))[0]) == []


async def test_the_first_format_stays_readable(tmp_path):
    file = tmp_path / "reservations"
    file.write_bytes(
        b"ulps-reservations 1 239369e3\n"
        b'{"type": 1, "registrations": [{"initiator": "iqn.2026-12.test:a", '
        b'"isid": "800000000001", "key": 7, "holds": true}]}\n'
    )
    a, _, _ = await start(file)
    assert await a.reserve_in(READ_RESERVATION) == struct.pack(">IIQ5xB2x", 0, 16, 7, 1)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda _: b"", "is damaged"),
        (lambda content: content[:-9], "is damaged"),
        (lambda content: content.replace(b'"key": 2', b'"key": 6'), "is damaged"),
        (lambda content: content.replace(b"reservations 1", b"reservations 2"), "newer ulps"),
    ],
)
async def test_a_damaged_file_is_an_error_and_is_kept(tmp_path, damage, words):
    file = tmp_path / "reservations"
    await reserved(WRITE_EXCLUSIVE, file)
    file.write_bytes(damaged := damage(file.read_bytes()))
    with pytest.raises(OSError, match=words):
        await start(file)
    assert file.read_bytes() == damaged


async def test_a_change_that_cannot_be_saved_does_not_happen(tmp_path):
    a, _, _ = await start(tmp_path / "state" / "reservations")
    (tmp_path / "state").write_text("in the way")
    assert await refusal(a.reserve_out(REGISTER, action_key=1, persists=True)) == (4, 0x4400)
    assert await keys(a) == []


async def test_persistence_is_neither_offered_nor_accepted_without_a_file():
    a, _, _ = await start()
    assert not (await a.reserve_in(REPORT_CAPABILITIES))[2] & 1
    assert await refusal(a.reserve_out(REGISTER, action_key=1, persists=True)) == (5, 0x2600)


async def test_nothing_of_a_fenced_host_lands_after_the_preemption():
    store = SlowStore(512)
    a, b, _ = await reserved(REGISTRANTS_ONLY, store=store)
    store.may_write = trio.Event()

    async def fence():
        await b.reserve_out(PREEMPT_AND_ABORT, REGISTRANTS_ONLY, key=2, action_key=1)
        assert store.content == BLOCK

    async with trio.open_nursery() as nursery:
        nursery.start_soon(a.write, 0, BLOCK)
        await wait_all_tasks_blocked()
        nursery.start_soon(fence)
        await wait_all_tasks_blocked()
        nursery.start_soon(refusal, a.write(0, bytes(512)))
        await wait_all_tasks_blocked()
        store.may_write.set()
    assert await refusal(a.write(0, bytes(512))) == CONFLICT
    assert store.content == BLOCK


@pytest.mark.parametrize(
    ("kind", "actor", "change", "attentions", "left"),
    [
        (WRITE_EXCLUSIVE, 0, (RELEASE, WRITE_EXCLUSIVE, 1), [[], [], []], [1, 2, 3]),
        (REGISTRANTS_ONLY, 0, (RELEASE, REGISTRANTS_ONLY, 1), [[], [0x2A04], [0x2A04]], [1, 2, 3]),
        (REGISTRANTS_ONLY, 0, (REGISTER, 0, 1, 0), [[], [0x2A04], [0x2A04]], [2, 3]),
        (ALL_REGISTRANTS, 0, (REGISTER, 0, 1, 0), [[], [], []], [2, 3]),
        (WRITE_EXCLUSIVE, 1, (CLEAR, 0, 2), [[0x2A03], [], [0x2A03]], []),
        (WRITE_EXCLUSIVE, 1, (PREEMPT, WRITE_EXCLUSIVE, 2, 1), [[0x2A05], [], []], [2, 3]),
        (WRITE_EXCLUSIVE, 1, (PREEMPT, REGISTRANTS_ONLY, 2, 1), [[0x2A05], [], [0x2A04]], [2, 3]),
        (WRITE_EXCLUSIVE, 1, (PREEMPT, 0, 2, 3), [[], [], [0x2A05]], [1, 2]),
        (ALL_REGISTRANTS, 1, (PREEMPT, WRITE_EXCLUSIVE, 2, 0), [[0x2A05], [], [0x2A05]], [2]),
    ],
)
async def test_who_is_told_of_a_change(kind, actor, change, attentions, left):
    hosts = await reserved(kind)
    await hosts[actor].reserve_out(*change)
    assert [await host.attentions() for host in hosts] == attentions
    assert await keys(hosts[0]) == left


@pytest.mark.parametrize(
    ("change", "answer"),
    [
        ((RELEASE, REGISTRANTS_ONLY, 1), (5, 0x2604)),
        ((PREEMPT, WRITE_EXCLUSIVE, 1, 0), (5, 0x2600)),
        ((PREEMPT, WRITE_EXCLUSIVE, 1, 9), CONFLICT),
        ((PREEMPT, 2, 1, 1), (5, 0x2400)),
        ((CLEAR, 0, 2), CONFLICT),
    ],
)
async def test_a_refused_change_leaves_everything(change, answer):
    a, _, _ = await reserved(WRITE_EXCLUSIVE)
    before = await a.reserve_in(READ_FULL_STATUS)
    assert await refusal(a.reserve_out(*change)) == answer
    assert await a.reserve_in(READ_FULL_STATUS) == before


async def test_full_status_names_the_holder():
    a, _, _ = await reserved(WRITE_EXCLUSIVE)
    name = b"iqn.2026-12.test:a,i,0x800000000001\0"
    expected = struct.pack(">Q4xBB4xHIBxH", 1, 1, WRITE_EXCLUSIVE, 1, 40, 0x45, 36) + name
    assert (await a.reserve_in(READ_FULL_STATUS))[8:72] == expected


async def test_registrations_are_limited():
    device = device_of(unit_of(SlowStore(512)))
    for number in range(256):
        await (await Host.ready(device, number)).reserve_out(REGISTER, action_key=1)
    late = await Host.ready(device)
    assert await refusal(late.reserve_out(REGISTER, action_key=1)) == (5, 0x5504)
