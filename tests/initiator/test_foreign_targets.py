"""What other targets may do, rightly or wrongly."""

import base64
import errno
import hashlib

import pytest
import trio

import ulps
from tests.api.servers import raises_errno
from tests.initiator.portals import SIZE
from tests.initiator.scripted import scripted
from ulps.iscsi import pdus
from ulps.iscsi.discovery import discover
from ulps.iscsi.initiator import connection
from ulps.iscsi.text import encode_text

ONE_WAY = {"user": "me", "secret": "ours"}
MUTUAL = {**ONE_WAY, "target_user": "you", "target_secret": "theirs"}
FOUND = [("found", [])]
CHALLENGE = bytes(range(256)) * 4
BLOCK = b"x" * 512


def chap(name, identifier, secret, challenge):
    return "0x" + hashlib.new(name, bytes([identifier]) + secret + challenge).hexdigest()


async def challenge(peer, algorithm="5", text="0x1234"):
    await peer.login_keys()
    await peer.answer_login({"AuthMethod": "CHAP"})
    assert algorithm in (await peer.login_keys())["CHAP_A"].split(",")
    await peer.answer_login({"CHAP_A": algorithm, "CHAP_I": "9", "CHAP_C": text})
    return await peer.login_keys()


@pytest.mark.parametrize("account", [ONE_WAY, MUTUAL], ids=["one-way", "mutual"])
@pytest.mark.parametrize(("algorithm", "name"), [("5", "md5"), ("6", "sha1"), ("7", "sha256")])
@pytest.mark.parametrize(
    "text", [f"0x{CHALLENGE.hex()}", f"0b{base64.b64encode(CHALLENGE).decode()}"], ids=["hex", "64"]
)
async def test_longest_challenge(transport, account, algorithm, name, text):
    async def script(accept):
        peer, proof = await accept(), {}
        keys = await challenge(peer, algorithm, text)
        assert (keys["CHAP_N"], keys["CHAP_R"]) == ("me", chap(name, 9, b"ours", CHALLENGE))
        if account is MUTUAL:
            response = chap(name, int(keys["CHAP_I"]), b"theirs", bytes.fromhex(keys["CHAP_C"][2:]))
            proof = {"CHAP_N": "you", "CHAP_R": response}
        await peer.answer_login(proof, transit=True)
        await peer.finish_login()
        await peer.list_one_target()

    async with scripted(script, transport) as url:
        assert await discover(url, **account) == FOUND


@pytest.mark.parametrize("keys", [{}, {"AuthMethod": "None"}, {"AuthMethod": "CHAP"}, None])
async def test_target_that_skips_its_proof_is_refused(transport, keys):
    async def script(accept):
        peer = await accept()
        await (challenge(peer) if keys is None else peer.login_keys())
        await peer.answer_login(keys, transit=True)

    async with scripted(script, transport) as url:
        with pytest.raises(PermissionError, match="mutual authentication failed"):
            await discover(url, **MUTUAL)


async def test_continued_login_text_and_the_targets_own_offers(transport):
    async def script(accept):
        peer = await accept()
        await peer.login_keys()
        await peer.answer_login(text=b"AuthMet", continues=True)
        assert await peer.login_keys() == {}
        await peer.answer_login(text=b"hod=None\0", transit=True)
        await peer.login_keys()
        await peer.answer_login({"IFMarker": "Yes", "X-odd": "1"})
        assert await peer.login_keys() == {"IFMarker": "No", "X-odd": "NotUnderstood"}
        await peer.answer_login(transit=True)
        await peer.list_one_target()

    async with scripted(script, transport) as url:
        assert await discover(url) == FOUND


async def test_200_targets_in_pieces_of_512_bytes(transport):
    names = [f"iqn.2026-01.test:{number}" for number in range(200)]
    text = encode_text(("TargetName", name) for name in names)

    async def script(accept):
        peer, tag = await accept(), pdus.NO_TAG
        await peer.log_in()
        for at in range(0, len(text), 512):
            request, _ = await peer.receive(pdus.TextRequest)
            assert request.transfer_tag == tag
            more = at + 512 < len(text)
            tag = at if more else pdus.NO_TAG
            response = pdus.TextResponse(final=not more, continues=more, transfer_tag=tag)
            await peer.send(response._replace(task_tag=request.task_tag), text[at : at + 512])
        await peer.see_out()

    async with scripted(script, transport) as url:
        assert [target.name for target in await discover(url)] == names


@pytest.mark.parametrize(("status", "visits"), [(0x0101, 2), (0x0102, 1)])
async def test_redirect_is_followed_and_kept_if_permanent(portal, status, visits):
    async def script(accept):
        for _ in range(visits):
            peer = await accept()
            await peer.login_keys()
            await peer.answer_login({"TargetAddress": f"{portal.address},1"}, status=status)

    async with scripted(script, portal.transport) as url, ulps.open_disk(url) as disk:
        assert disk.size == SIZE
        portal.cut()
        assert await disk.pread(1, 0) == b"\0"


async def test_redirect_loop_ends(transport):
    async def script(accept):
        for _ in range(9):
            peer = await accept()
            await peer.login_keys()
            await peer.answer_login({"TargetAddress": accept.address}, status=0x0101)

    async with scripted(script, transport) as url:
        with raises_errno(errno.ELOOP):
            await discover(url)


async def test_other_protocol_is_a_clear_error():
    async def script(accept):
        await (await accept()).stream.send_all(b"HTTP/1.1 400 Bad Request\r\n" * 4)

    async with scripted(script) as url:
        with pytest.raises(OSError, match="not iSCSI"):
            await discover(url)


async def test_refused_digest_is_an_error():
    async def script(accept):
        await (await accept()).log_in(HeaderDigest="Reject")

    async with scripted(script, header_digest="crc32c") as url:
        with pytest.raises(OSError, match="refused a digest"):
            async with ulps.open_disk(url):
                pass


async def answer_one_read(peer):
    command, _ = await peer.receive(pdus.ScsiCommand)
    await peer.answer_read(command, BLOCK)
    await peer.see_out()


async def test_closed_window_holds_commands_back():
    async def script(accept):
        peer = await accept()
        peer.window = 1
        await peer.open_disk()
        command, _ = await peer.receive(pdus.ScsiCommand)
        peer.window = 0
        await peer.answer_read(command, BLOCK)
        for tag in range(3):
            await peer.send(pdus.NopIn(transfer_tag=tag))
            assert (await peer.receive(pdus.NopOut))[0].transfer_tag == tag
        peer.window = 1
        await peer.send(pdus.NopIn())
        await answer_one_read(peer)

    async with scripted(script) as url, ulps.open_disk(url) as disk, trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(disk.pread, 512, 0)


@pytest.mark.parametrize(
    ("header", "data"),
    [
        (pdus.DataIn(has_status=True), BLOCK * 2),
        (pdus.DataIn(has_status=True, offset=4), BLOCK[4:]),
        (pdus.R2t(length=512), b""),
        (pdus.LoginResponse(), b""),
        (pdus.AsyncMessage(event=2), b""),
    ],
    ids=["too much", "gap", "R2T", "login", "dropped"],
)
async def test_malformed_pdu_costs_only_the_connection(header, data):
    async def script(accept):
        peer = await accept()
        await peer.open_disk()
        command, _ = await peer.receive(pdus.ScsiCommand)
        await peer.send(header._replace(task_tag=command.task_tag), data)
        peer = await accept()
        await peer.open_disk()
        await answer_one_read(peer)

    async with scripted(script) as url, ulps.open_disk(url) as disk:
        assert await disk.pread(512, 0) == BLOCK


async def test_rejected_command_fails():
    async def script(accept):
        peer = await accept()
        await peer.open_disk()
        command, _ = await peer.receive(pdus.ScsiCommand)
        await peer.send(pdus.Reject(reason=9), pdus.encode_header(command, 0))

    async with scripted(script) as url, ulps.open_disk(url) as disk:
        with pytest.raises(OSError, match="rejected"):
            await disk.pread(512, 0)


async def test_request_for_logout_is_honoured_once_commands_end():
    async def script(accept):
        peer = await accept()
        await peer.open_disk()
        command, _ = await peer.receive(pdus.ScsiCommand)
        await peer.send(pdus.AsyncMessage(event=1))
        await peer.answer_read(command, BLOCK)
        await peer.see_out()
        peer = await accept()
        await peer.open_disk()
        await answer_one_read(peer)

    async with scripted(script) as url, ulps.open_disk(url) as disk:
        assert await disk.pread(512, 0) == await disk.pread(512, 0) == BLOCK


@pytest.mark.parametrize("outcome", [pdus.TaskOutcome.NO_SUCH_TASK, pdus.TaskOutcome.REJECTED])
async def test_forgotten_command_is_aborted_and_sent_again(monkeypatch, outcome):
    monkeypatch.setattr(connection, "ABORT_AFTER", 1)

    async def script(accept):
        peer = await accept()
        await peer.open_disk()
        command, _ = await peer.receive(pdus.ScsiCommand)
        abort, _ = await peer.receive(pdus.TaskRequest)
        assert (abort.function, abort.referenced_tag) == (1, command.task_tag)
        assert abort.referenced_cmd_sn == command.cmd_sn
        await peer.send(pdus.TaskResponse(task_tag=abort.task_tag, response=outcome))
        if outcome == pdus.TaskOutcome.REJECTED:
            peer = await accept()
            await peer.open_disk()
        await answer_one_read(peer)

    async with scripted(script) as url, ulps.open_disk(url) as disk:
        assert await disk.pread(512, 0) == BLOCK


async def test_unanswered_keep_alive_ends_the_connection(monkeypatch):
    monkeypatch.setattr(connection, "PING_INTERVAL", 1)
    monkeypatch.setattr(connection, "ANSWER_TIMEOUT", 0.5)
    dropped = trio.Event()

    async def script(accept):
        peer = await accept()
        await peer.open_disk()
        ping, data = await peer.receive(pdus.NopOut)
        assert (ping.transfer_tag, data) == (pdus.NO_TAG, b"")
        assert await peer.stream.receive_some() == b""
        dropped.set()

    async with scripted(script) as url, ulps.open_disk(url):
        await dropped.wait()
