"""Logging in to our own target, and finding its targets and LUNs."""

import errno
import logging
from urllib.parse import quote

import pytest

import ulps
from tests.api.servers import raises_errno
from tests.initiator.portals import IQN, SIZE, Device, offering
from ulps.iscsi.chap import Account
from ulps.iscsi.discovery import discover, list_luns

SECRETS = ["ab#c d&e%f@12345", "pässwörd-密码-12", "a/b?c@d/e?f=g&h"]
OURS, THEIRS = Account("0xcafe", b"initiator-secret"), Account("tärget", b"the-target-secret")
ONE_WAY = {"user": OURS.user, "secret": OURS.secret}
MUTUAL = {**ONE_WAY, "target_user": THEIRS.user, "target_secret": THEIRS.secret}


async def size_of(url, **options):
    async with ulps.open_disk(url, **options) as disk:
        return disk.size


@pytest.mark.parametrize("secret", SECRETS)
async def test_secret_arrives_whole_by_every_route(
    serve, device, secret, tmp_path, monkeypatch, caplog
):
    caplog.set_level(logging.DEBUG)
    file = tmp_path / "secret"
    file.write_bytes(b"\xef\xbb\xbf" + secret.encode() + b"\r\n")
    async with serve(offering(device, accounts=[Account("0xcafe", secret.encode())])) as portal:
        assert await size_of(portal.url(account=f"0xcafe%{secret}")) == SIZE
        assert await size_of(portal.url(user="0xcafe", secret=quote(secret))) == SIZE
        assert await size_of(portal.url(), user="0xcafe", secret=secret) == SIZE
        assert await size_of(portal.url(account="0xcafe"), secret_file=file) == SIZE
        monkeypatch.setenv("ULPS_CHAP_USER", "0xcafe")
        monkeypatch.setenv("ULPS_CHAP_SECRET", secret)
        assert await size_of(portal.url()) == SIZE
        with raises_errno(errno.EACCES) as caught:
            await size_of(portal.url(), secret=secret[:-1] + "x")
    assert "check the CHAP user and secret" in caught.value.strerror
    assert secret[:-1] not in caplog.text + repr(caught.value)


async def test_mutual_chap(serve, device):
    async with serve(offering(device, accounts=[OURS], target_account=THEIRS)) as portal:
        assert await size_of(portal.url(), **MUTUAL) == SIZE
        assert [target.name for target in await discover(portal.url(), **MUTUAL)] == [IQN]
        for wrong in {"target_secret": "the-target-secreT"}, {"target_user": "other"}:
            with pytest.raises(PermissionError, match="mutual authentication failed"):
                await size_of(portal.url(), **MUTUAL | wrong)
        with pytest.raises(PermissionError, match="give a CHAP user and secret"):
            await size_of(portal.url())


async def test_open_target_takes_one_way_chap_but_not_mutual(portal):
    assert await size_of(portal.url(), **ONE_WAY) == SIZE
    with pytest.raises(PermissionError):
        await size_of(portal.url(), **MUTUAL)


async def test_unknown_target_and_lun(portal):
    with pytest.raises(FileNotFoundError, match=r"test:other: target not found; `ulps discover`"):
        await size_of(portal.url(iqn="iqn.2026-01.test:other"))
    with raises_errno(errno.ENXIO) as caught:
        await size_of(portal.url(lun=7))
    assert "no such LUN" in caught.value.strerror


async def test_denial_names_the_initiator(serve, device):
    async with serve(offering(device, denial="a rule")) as portal:
        with pytest.raises(PermissionError, match=r"allow this address and iqn\.2026-01\.test:me"):
            await size_of(portal.url(initiator_name="iqn.2026-01.test:me"))


async def test_name_is_stable_and_isid_is_fresh_unless_given(portal, device):
    await size_of(portal.url())
    await size_of(portal.url())
    await size_of(portal.url(isid="800000000001", initiator_name="iqn.2026-01.test:me"))
    first, second, third = device.ports
    assert first.name == second.name
    assert first.isid != second.isid
    assert third == ("iqn.2026-01.test:me", bytes.fromhex("800000000001"))


async def test_ipv6_address_with_port_secret_and_escape(serve, store):
    offered = offering(Device(store, luns=[1]), accounts=[Account("user", b"41secret123456")])
    async with serve(offered, host="[::1]") as portal:
        url = portal.url(1, "iqn.2026-01.test%3Adisk", account="user%41secret123456")
        assert await size_of(url) == SIZE


async def test_200_targets_are_found_once_each(serve, device):
    names = [f"iqn.2026-01.test:{number}-{'x' * 100}" for number in range(200)]
    async with serve(offering(device, names=names)) as portal:
        found = await discover(portal.url(iqn="", lun=""))
    assert sorted(found) == sorted((name, [portal.address]) for name in names)


async def test_luns_are_listed_and_reached(serve, store):
    async with serve(offering(Device(store, luns=[300, 2, 16383]))) as portal:
        assert await list_luns(portal.url(lun="")) == [2, 300, 16383]
        assert await size_of(portal.url(300)) == SIZE
