"""Rules, CHAP and discovery, as the configuration sets them."""

import pytest

import ulps
from tests.daemon.tables import A, B, target
from tests.support.commands import run, run_ulps
from tests.support.requirements import require_programs
from tests.support.transports import DISK_URLS, TRANSPORTS

ME = "iqn.2026-01.test:me"
AWKWARD, FOREIGN = "ab#c d&e%f@12345", "pässwörd-秘密-12345"


async def admits(url, **options):
    try:
        async with ulps.open_disk(url, **options) as disk:
            return disk.size == 1 << 20
    except PermissionError:
        return False


def discover(daemon, transport, query=""):
    """Each target that is listed."""
    scheme = DISK_URLS[transport].partition(":")[0]
    listing = run_ulps("discover", f"{scheme}://{daemon.address}/?{query}").stdout
    return sorted(word.split("/")[3] for word in listing.split() if "://" in word)


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_rules_by_address_and_name(start_daemon, transport):
    here, elsewhere = 'allow = "127.0.0.1"', 'allow = ["192.0.2.0/24"]'
    me, another = f'initiators = ["{ME.upper()}"]', f'initiators = "{B}"'
    admitting = [here, me, f"{here}\n{me}"]
    denying = [elsewhere, another, f"{here}\n{another}", f"{elsewhere}\n{me}"]
    rules = {f"{A}{n}": keys for n, keys in enumerate(admitting + denying)}
    daemon = start_daemon("".join(target(name, keys=keys) for name, keys in rules.items()))
    admitted = [n for n in rules if await admits(daemon.disk(transport, n), initiator_name=ME)]
    assert admitted == list(rules)[:3]
    assert sorted(set(discover(daemon, transport, f"initiator_name={ME}"))) == admitted
    assert "allow 192.0.2.0/24" in daemon.log
    assert f"initiators {B}" in daemon.log


def test_200_targets_are_discovered_once_each(start_daemon):
    names = [f"{A}{n:03}" for n in range(200)]
    daemon = start_daemon("".join(map(target, names)))
    for transport in TRANSPORTS:
        assert discover(daemon, transport) == names


def test_the_advertised_address_is_what_discovery_gives(start_daemon):
    require_programs("iscsi-ls")
    daemon = start_daemon(target(A), iscsi='listen = "127.0.0.1:0"\nadvertise = "127.0.0.9"')
    assert f"Portal:127.0.0.9:{daemon.port}," in run("iscsi-ls", f"iscsi://{daemon.address}").stdout


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_secrets_from_every_source_stay_whole(start_daemon, tmp_path, transport):
    (tmp_path / "secret").write_bytes(f"\ufeff{AWKWARD}\r\n".encode())
    accounts = f"""
        chap = [
            {{ user = "0xcafe", secret = "{AWKWARD}" }},
            {{ user = "jürgen", secret = "{FOREIGN}" }},
            {{ user = "file", secret_file = "secret" }},
            {{ user = "env", secret_env = "THE_SECRET" }},
        ]
        mutual_chap = {{ user = "target", secret = "the target's own" }}
    """
    tables = f"[iscsi.discovery]\n{accounts}\n{target(A, keys=accounts)}"
    daemon = start_daemon(tables, env={"THE_SECRET": FOREIGN})
    url = daemon.disk(transport, A)
    mutual = {"target_user": "target", "target_secret": "the target's own"}
    secrets = {"0xcafe": AWKWARD, "jürgen": FOREIGN, "file": AWKWARD, "env": FOREIGN}
    for user, secret in secrets.items():
        assert await admits(url, user=user, secret=secret)
        assert await admits(url, user=user, secret=secret, **mutual)
        assert not await admits(url, user=user, secret=secret[:-1] + "6")
    assert not await admits(url)
    assert run_ulps("discover", daemon.address, check=False).returncode == 1
    assert discover(daemon, transport, f"user=file&secret_file={tmp_path}/secret") == [A]
    assert AWKWARD[:-1] not in daemon.log
    assert FOREIGN[:-1] not in daemon.log
