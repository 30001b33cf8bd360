"""`ulps discover`, and what `ls` and `stat` say of portals, targets and LUNs."""

import errno
import logging
import os
import re
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote

import click
import trio

from ..iscsi import discovery
from ..iscsi.disk import open_disk
from ..iscsi.url import parse_source, redacted
from ..terminal import printable
from ..urls import UrlError, is_url
from .output import print_json, print_rows

log = logging.getLogger(__name__)

MAX_LOGINS = 8
"""At once."""
LOGIN_SECONDS = 10
"""A portal may name addresses that we cannot reach."""

_URL = re.compile(r"(\w+://(?:.*?@)??)([^@/?]+)(?:/[^?@]*)?(\?.*)?", re.DOTALL)


@dataclass(frozen=True)
class _Found:
    """A target, or one of its LUNs."""

    url: str
    secrets: dict[str, Any] = field(repr=False)
    """Those that the URL needs, and no longer holds."""
    target: str
    lun: int | None
    details: dict[str, object] = field(default_factory=dict)

    @classmethod
    def at(cls, url: str) -> "_Found":
        source, public = parse_source(url), redacted(url)
        accounts = {"secret": source.account, "target_secret": source.target_account}
        secrets = {
            key: account.secret
            for key, account in accounts.items()
            if account and not re.search(f"[?&]{key}_file=", public)
        }
        return cls(public, secrets, source.target or "", source.lun)

    def beside(self, target: str, lun: int | None, portal: str = "") -> "_Found":
        """Another place, with the same account and options. A peer may have chosen its words."""
        match = _URL.fullmatch(self.url)
        if match is None or not target:
            raise UrlError("no URL can name it")
        start, address, query = match.groups("")
        address = quote(os.fsencode(portal), "[]:") if portal else address
        path = quote(os.fsencode(target), ":") + ("" if lun is None else f"/{lun}")
        url = f"{start}{address}/{path}{query}"
        parse_source(url, **self.secrets)
        return _Found(url, self.secrets, target, lun)

    @property
    def title(self) -> str:
        return printable(self.url)

    def as_json(self) -> dict[str, object]:
        kind = "target" if self.lun is None else "lun"
        place = {"url": self.url, "type": kind, "target": self.target, "lun": self.lun}
        return place | self.details

    def as_long_line(self) -> str:
        size, block_size = (self.details.get(key, "-") for key in ("size", "block_size"))
        mode = "ro" if self.details.get("read_only") else "rw" if self.details else "-"
        return f"{size:>15} {block_size:>4} {mode:>2} {self.title}"


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print an array with an object for each.")
@click.argument("portal", metavar="HOST[:PORT]")
def discover(portal: str, as_json: bool) -> None:
    """Print a URL for each LUN that a portal offers.

    It asks over TCP. Give a URL instead, such as iser://HOST, for iSER, CHAP or other options.
    """
    url = portal if is_url(portal) else f"iscsi://{portal}"
    _print(trio.run(_discover, url), long=False, as_json=as_json)


def list_disks(url: str, *, long: bool, as_json: bool) -> None:
    _print(trio.run(_list, url, long or as_json), long=long, as_json=as_json)


def stat_disk(url: str, *, as_json: bool) -> None:
    lun = trio.run(_measure, _Found.at(url))
    if as_json:
        print_json(lun.as_json())
        return
    details = {key.replace("_", " ").capitalize(): value for key, value in lun.details.items()}
    details["Read only"] = "yes" if lun.details["read_only"] else "no"
    print_rows({"URL": lun.title, "Target": lun.target, "LUN": lun.lun, **details})


async def _discover(url: str) -> list[_Found]:
    async def expand(target: _Found) -> None:
        reason = "no answer in time"
        async with logins:
            with trio.move_on_after(LOGIN_SECONDS):
                try:
                    luns[target.url] = await _luns(target)
                    return
                except OSError as error:
                    reason = error.strerror or str(error)
        log.warning("cannot list the LUNs of %s: %s", target.title, reason)

    logins = trio.Semaphore(MAX_LOGINS)
    luns: dict[str, list[_Found]] = {}
    targets = await _targets(_Found.at(url))
    async with trio.open_nursery() as nursery:
        for target in targets:
            nursery.start_soon(expand, target)
    return [found for target in targets for found in luns.get(target.url) or [target]]


async def _list(url: str, with_details: bool) -> list[_Found]:
    named = _Found.at(url)
    if named.lun is not None:
        return [await _measure(named)]
    if not named.target:
        return await _targets(named)
    luns = await _luns(named)
    return [await _measure_if_disk(lun) for lun in luns] if with_details else luns


async def _targets(asked: _Found) -> list[_Found]:
    found = {}
    for name, portals in await discovery.discover(asked.url, **asked.secrets):
        # With no address, a target is at the portal that we asked (RFC 7143, appendix C).
        for portal in portals or [""]:
            try:
                target = asked.beside(name, None, portal)
            except UrlError:
                log.warning("the portal offers %r at %r, which no URL can name", name, portal)
            else:
                found[target.url] = target
    return list(found.values())


async def _luns(target: _Found) -> list[_Found]:
    numbers = await discovery.list_luns(target.url, **target.secrets)
    return [target.beside(target.target, number) for number in numbers]


async def _measure(lun: _Found) -> _Found:
    async with open_disk(lun.url, **lun.secrets) as disk:
        keys = "size", "block_size", "read_only", "serial"
        return replace(lun, details={key: getattr(disk, key) for key in keys})


async def _measure_if_disk(lun: _Found) -> _Found:
    """tgt's LUN 0, for one, is a controller."""
    try:
        return await _measure(lun)
    except OSError as error:
        if error.errno not in (errno.ENXIO, errno.ENOTBLK):
            raise
        return lun


def _print(found: list[_Found], *, long: bool, as_json: bool) -> None:
    if as_json:
        print_json([each.as_json() for each in found])
    elif found:
        click.echo("\n".join(each.as_long_line() if long else each.title for each in found))
