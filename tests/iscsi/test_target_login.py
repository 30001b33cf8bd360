"""Login, CHAP, access rules, discovery, reinstatement and reloads."""

import base64
import logging

import pytest
import trio

import rdma
from ulps.iscsi import pdus
from ulps.iscsi.chap import Account
from ulps.iscsi.pdus import LoginStatus
from ulps.iscsi.portal import Target
from ulps.iscsi.target import server
from ulps.iscsi.text import decode_text, encode_text

from . import scripted
from .scripted import GATED, IQN, NAME, NOTHING, Device, admit_all, chap, on_rdma, on_tcp, pattern

bench = scripted.bench

ALICE = Account("0xcafe", b"ab#c d&e%f@12345")
BOB = Account("bjørn", "pässwörd-密码-12".encode())
OURS = Account("target", b"the target's secret")


async def test_keys_are_answered_and_login_ends_in_one_round(bench):
    keys = {"ErrorRecoveryLevel": 2, "MaxConnections": 8, "InitialR2T": "No", "X-a": 1}
    script = await bench.session(keys, target=IQN.upper())
    answers = {"ErrorRecoveryLevel": "0", "MaxConnections": "1", "InitialR2T": "No"}
    answers |= {"X-a": "NotUnderstood", "TargetPortalGroupTag": "1"}
    assert script.agreed.items() >= answers.items()
    response = script.accepted
    assert (response.transit, response.next_stage, bool(response.tsih)) == (True, 3, True)
    assert (response.exp_cmd_sn, response.max_cmd_sn) == (100, 163)
    assert (await script.ping()).stat_sn == response.stat_sn + 1


@pytest.mark.parametrize(
    ("keys", "fields", "status"),
    [
        ({"TargetName": "iqn.2026-12.test:\x1b[2J"}, {}, LoginStatus.NOT_FOUND),
        ({"TargetName": ""}, {}, LoginStatus.MISSING_PARAMETER),
        ({"InitiatorName": ""}, {}, LoginStatus.MISSING_PARAMETER),
        ({"InitiatorName": "x" * 224}, {}, LoginStatus.INITIATOR_ERROR),
        ({"SessionType": "Odd"}, {}, LoginStatus.SESSION_TYPE_NOT_SUPPORTED),
        ({"no key": "1"}, {}, LoginStatus.INITIATOR_ERROR),
        ({}, {"min_version": 1}, LoginStatus.UNSUPPORTED_VERSION),
        ({}, {"tsih": 9}, LoginStatus.NO_SUCH_SESSION),
        ({}, {"continues": True}, LoginStatus.INITIATOR_ERROR),
    ],
)
async def test_bad_login_gets_its_status(bench, caplog, keys, fields, status):
    script = await bench.connect()
    response, _ = await script.step({"RDMAExtensions": "Yes", **keys}, 1, 3, **fields)
    assert response.status == status
    await script.expect_end()
    assert "refused the login" in caplog.text
    assert "\x1b" not in caplog.text
    assert bench.device.events == []


async def test_command_before_login_is_refused(bench):
    script = await bench.connect()
    await script.start(NOTHING)
    assert (await script.receive())[0].status == LoginStatus.INVALID_DURING_LOGIN
    await script.expect_end()


@on_rdma
async def test_iser_needs_its_extensions(bench):
    script = await bench.connect()
    assert await script.log_in(RDMAExtensions="No") == LoginStatus.MISSING_PARAMETER


@on_tcp
async def test_refused_stream_gets_a_status(bench):
    bench.serve_stream = bench.server.refuse_stream
    script = await bench.connect()
    assert await script.log_in() == LoginStatus.SESSION_TYPE_NOT_SUPPORTED
    await script.expect_end()


async def test_login_text_continues_both_ways(bench):
    script = await bench.connect()
    unknown = [f"X-key{number}" for number in range(900)]
    keys = script.identity | {"RDMAExtensions": "Yes"} | dict.fromkeys(unknown, 1)
    text = encode_text(keys.items())
    await script.send_login(text[:5001], 1, continues=True)
    response, answer = await script.receive()
    assert (response.transit, answer) == (False, b"")
    await script.send_login(text[5001:], 1, 3)
    while not response.transit:
        response, piece = await script.receive()
        answer += piece
        if response.continues:
            await script.send_login(b"", 1, 3)
    assert [key for key, value in decode_text(answer) if value == "NotUnderstood"] == unknown
    await script.ping()


async def test_endless_login_text_is_refused(bench):
    script, statuses = await bench.connect(), []
    for _ in range(8):
        await script.send_login(b"x" * 8192, 1, continues=True)
        statuses.append((await script.receive())[0].status)
    assert statuses == [0] * 7 + [LoginStatus.OUT_OF_RESOURCES]


async def test_login_has_a_time_limit(bench, monkeypatch, caplog):
    monkeypatch.setattr(server, "LOGIN_TIME", 0.05)
    await (await bench.connect()).expect_end()
    assert "did not log in within" in caplog.text


@pytest.mark.parametrize("target", [IQN, None])
@pytest.mark.parametrize(("algorithm", "account"), [("5", ALICE), ("6", BOB), ("7", ALICE)])
@pytest.mark.parametrize(
    "encoded",
    [None, "0x" + pattern(1024).hex(), "0b" + base64.b64encode(pattern(1024)).decode()],
    ids=["one-way", "hex", "base64"],
)
async def test_chap(bench, target, algorithm, account, encoded):
    bench.offer(accounts=[ALICE, BOB], own=OURS)
    script = await bench.connect(target=target)
    challenge = await script.get_challenge(f"99,{algorithm},5")
    assert challenge["CHAP_A"] == algorithm
    mutual = {"CHAP_I": 200, "CHAP_C": encoded} if encoded else {}
    response, keys = await script.prove(challenge, account, **mutual)
    assert (response.status, response.transit) == (0, True)
    proof = {"CHAP_N": "target", "CHAP_R": chap(algorithm, 200, OURS.secret, pattern(1024))}
    assert keys == (proof if encoded else {})
    assert await script.log_in() == 0


@pytest.mark.parametrize("target", [IQN, None])
@pytest.mark.parametrize(
    "fault", ["secret", "user", "reflection", "no own account", "same secret", "algorithm"]
)
async def test_failed_chap_is_refused_and_logs_no_secret(bench, caplog, target, fault):
    caplog.set_level(logging.DEBUG)
    own = {"no own account": None, "same secret": Account("t", ALICE.secret)}.get(fault, OURS)
    bench.offer(accounts=[ALICE, BOB], own=own)
    script = await bench.connect(target=target)
    if fault == "algorithm":
        await script.step({"AuthMethod": "CHAP"}, 0)
        response, keys = await script.step({"CHAP_A": "99"}, 0)
    else:
        challenge = await script.get_challenge()
        account = {
            "secret": Account(ALICE.user, ALICE.secret[:-1] + b"6"),
            "user": Account(BOB.user, ALICE.secret),
        }.get(fault, ALICE)
        value = challenge["CHAP_C"] if fault == "reflection" else "0x0102030405060708"
        response, keys = await script.prove(challenge, account, CHAP_I=1, CHAP_C=value)
    assert (response.status, keys) == (LoginStatus.AUTHENTICATION_FAILED, {})
    await script.expect_end()
    assert "CHAP" in caplog.text
    assert "d&e%f" not in caplog.text


@pytest.mark.parametrize(
    "steps",
    [
        [({}, 1, 3)],
        [({}, 0, 3)],
        [({"AuthMethod": "None"}, 0, 1)],
        [({"CHAP_N": ALICE.user, "CHAP_R": "0x00"}, 0, 1)],
        [({"AuthMethod": "CHAP"}, 0, 1), ({}, 0, 1)],
        [({"AuthMethod": "CHAP"}, 0, 3), ({"CHAP_A": 5}, 0, 3), ({}, 0, 3)],
        [({"AuthMethod": "CHAP"}, 0, 1), ({}, 1, 3)],
    ],
)
async def test_chap_cannot_be_skipped(bench, steps):
    bench.offer(accounts=[ALICE])
    script = await bench.connect()
    for step in steps:
        response, _ = await script.step(*step)
        assert not response.transit
    assert response.status >> 8 == 2
    await script.expect_end()


@pytest.mark.parametrize(
    ("address", "name", "rule"),
    [
        ("127.0.0.1", None, None),
        (None, NAME, None),
        ("127.0.0.1", NAME, None),
        ("127.0.0.9", NAME, "the address rule"),
        ("127.0.0.1", "iqn.2026-12.test:other", "the name rule"),
    ],
)
async def test_access_rules_decide_discovery_and_login(bench, caplog, address, name, rule):
    def denial(their_address, their_name):
        if address not in (None, str(their_address)):
            return "the address rule"
        return None if name in (None, their_name) else "the name rule"

    bench.offer(denial)
    found, _ = await (await bench.session(target=None)).send_targets()
    status = await (await bench.connect()).log_in()
    if rule is None:
        assert found == [("TargetName", IQN), ("TargetAddress", f"{bench.address},1")]
        assert status == 0
    else:
        assert (found, status) == ([], LoginStatus.NOT_AUTHORIZED)
        assert caplog.text.count(rule) == 2


@pytest.mark.parametrize("limit", [512, None])
async def test_long_discovery_reply_continues(bench, limit):
    names = [f"{IQN}{number}" for number in range(200)]
    targets = dict.fromkeys(names, Target(bench.device, admit_all))
    bench.offer(targets=targets, advertised=rdma.Address("fd00::1", 0))
    key = "InitiatorRecvDataSegmentLength" if bench.fabric else "MaxRecvDataSegmentLength"
    script = await bench.session({key: limit} if limit else {}, target=None)
    found, pieces = await script.send_targets()
    assert found[::2] == [("TargetName", name) for name in names]
    assert set(found[1::2]) == {("TargetAddress", f"[fd00::1]:{bench.address.port},1")}
    assert max(map(len, pieces)) == (limit or 8192)


async def test_normal_session_learns_only_of_its_own_target(bench):
    bench.offer(targets=dict.fromkeys([IQN, IQN + "2"], Target(bench.device, admit_all)))
    script = await bench.session()
    assert (await script.send_targets(""))[0][::2] == [("TargetName", IQN)]
    assert (await script.send_targets(IQN + "2"))[0] == []
    assert (await script.send_targets())[0] == [("SendTargets", "Reject")]


async def test_discovery_session_runs_no_commands(bench):
    script = await bench.session(target=None)
    await script.start(NOTHING)
    assert type((await script.receive())[0]) is pdus.Reject
    assert bench.device.events == []


async def test_reinstatement_waits_for_the_old_sessions_commands(bench):
    old, bystander = await bench.session(), await bench.session(isid=b"ISID-2")
    await old.start(GATED, 7)
    await bench.device.arrivals.acquire()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(bench.session)
        await old.expect_end()
        await bystander.ping()
        bench.device.gate.set()
    assert bench.device.events == ["attach", "attach", 7, "passed", "close", "attach"]


async def test_failed_login_leaves_the_session_alone(bench):
    first = await bench.session()
    second = await bench.connect()
    response, _ = await second.step({"RDMAExtensions": "Yes"}, 1, 3, tsih=first.accepted.tsih)
    assert response.status == LoginStatus.TOO_MANY_CONNECTIONS
    await first.ping()


@pytest.mark.parametrize("change", ["removed", "replaced", "denied", "secret"])
async def test_reload_ends_only_the_sessions_that_it_has_no_place_for(bench, change):
    bench.offer(accounts=[ALICE])
    script = await bench.connect()
    await script.prove(await script.get_challenge(), ALICE)
    assert await script.log_in() == 0
    bench.offer(accounts=[BOB, ALICE])
    await script.ping()
    bench.offer(
        **{
            "removed": {"targets": {}},
            "replaced": {"targets": {IQN: Target(Device(), admit_all)}},
            "denied": {"denial": lambda address, name: "a rule"},
            "secret": {"accounts": [Account(ALICE.user, b"another secret")]},
        }[change]
    )
    await script.expect_end()


async def test_reload_reaches_a_login_under_way(bench):
    script = await bench.connect()
    await script.step({"AuthMethod": "None"}, 0, 1)
    bench.offer(accounts=[ALICE])
    assert await script.log_in() == LoginStatus.AUTHENTICATION_FAILED
