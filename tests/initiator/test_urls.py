"""Disk URLs, their options, and the secrets in them."""

import errno
import math
import traceback

import pytest

from tests.api.servers import raises_errno
from ulps.iscsi.chap import Account
from ulps.iscsi.secrets import read_secret
from ulps.iscsi.url import is_disk_url, parse_source, redacted
from ulps.urls import UrlError

PLAIN = "iser://host/iqn.a:b/0"


def test_port_ipv6_secret_and_escape():
    source = parse_source("iser://user%41secret123456@[::1]:99/iqn.2026-01.test%3Adisk/1")
    assert (source.host, source.port, source.lun) == ("::1", 99, 1)
    assert source.target == "iqn.2026-01.test:disk"
    assert source.account == Account("user", b"41secret123456")


def test_defaults():
    source = parse_source("iscsi://host")
    assert (source.port, source.target, source.lun) == (3260, None, None)
    assert (source.device, source.timeout, source.account) == ("tcp", 60, None)
    assert parse_source(PLAIN, timeout="inf").timeout == math.inf


@pytest.mark.parametrize("secret", ["a@b", "a/b", "a?b", "a#b", "a&b", "a%b", "a:b", "x@y/z?q@"])
def test_secret_before_the_host_is_taken_as_it_is(secret):
    url = f"iser://me%{secret}@host/iqn.a:b/0?initiator_name=n@m"
    assert parse_source(url).account == Account("me", secret.encode())
    assert redacted(url) == "iser://me@host/iqn.a:b/0?initiator_name=n@m"


def test_colon_also_separates_and_the_query_is_decoded():
    source = parse_source("iscsi://me:s@host/t/0?target_user=u&target_secret=a@b/%26%ff#")
    assert source.account == Account("me", b"s")
    assert source.target_account == Account("u", b"a@b/&\xff#")


def test_environment_gives_way_to_the_url_and_libiscsi_to_ours(monkeypatch):
    monkeypatch.setenv("LIBISCSI_CHAP_USERNAME", "theirs")
    monkeypatch.setenv("LIBISCSI_CHAP_PASSWORD", "1")
    monkeypatch.setenv("LIBISCSI_CHAP_TARGET_USERNAME", "target")
    monkeypatch.setenv("ULPS_CHAP_TARGET_SECRET", "2")
    assert parse_source(PLAIN).account == Account("theirs", b"1")
    assert parse_source(PLAIN).target_account == Account("target", b"2")
    monkeypatch.setenv("ULPS_CHAP_SECRET", "3")
    assert parse_source(PLAIN, user="me").account == Account("me", b"3")
    assert parse_source(PLAIN, secret="4").account == Account("theirs", b"4")


@pytest.mark.parametrize(
    "url",
    [
        "iser://me%HUSH",
        "iser://me:HUSH/t/0",
        "iser://me%HUSH/t/0",
        "iser://me%a@HUSH b/t/0",
        "iser://me%HUSH@host:0/t/0",
        "iser://me%HUSH@host/t/x",
        "iser://me%a/HUSH?HUSH",
        "iser:/me%HUSH@host/t/0",
        "isre://me%HUSH@host/t/0",
        "iser://me%HUSH@host/t/0?secret=HUSH2",
        "iser://host/t/0?user=me&secret=a&HUSH",
        "iser://host/t/0?user=me&secret=a&HUSH=b",
        "iser://host/t/0?target_password=HUSH",
        "iser://host/t/0?target_password=HUSH@HUSH",
        "iser://host/t/0?secret=HUSH",
        "iser://host/t/0&secret=HUSH",
        "iser://host/t&secret=HUSH/x",
        "iser://me%HUSH@host/t/0?target_user=t&target_secret=HUSH",
    ],
)
def test_bad_url_keeps_its_secret(url):
    with pytest.raises(UrlError) as caught:
        parse_source(url)
    assert "HUSH" not in "".join(traceback.format_exception(caught.value)) + redacted(url)


def test_repr_and_redaction_hide_both_secrets():
    url = "iscsi://me%HUSH@host/t/0?target_user=t&target_secret=HUSH2&timeout=5"
    assert "HUSH" not in repr(parse_source(url))
    assert redacted(url) == "iscsi://me@host/t/0?target_user=t&timeout=5"


@pytest.mark.parametrize(
    "text", [PLAIN, "nfs://host/a%20b", "nfs://host/a", "me@host%", "iser://h/t/x"]
)
def test_text_without_a_secret_is_not_redacted(text):
    assert redacted(text) == text
    assert is_disk_url(text) == text.startswith("iser")


@pytest.mark.parametrize(
    ("url", "options", "complaint"),
    [
        (PLAIN + "?colour=red", {}, "unknown option 'colour'"),
        (PLAIN, {"colour": "red"}, "unknown option 'colour'"),
        (PLAIN, {"isid": "12"}, "12 hexadecimal digits"),
        (PLAIN, {"device": "tcp"}, "write iscsi://"),
        (PLAIN, {"header_digest": "crc32c"}, "iSER has no digests"),
        (PLAIN, {"initiator_name": "a\0b"}, "no NUL"),
        (PLAIN, {"user": "me"}, "needs its secret"),
        (PLAIN, {"target_user": "t", "target_secret": "s"}, "our own account"),
        ("iscsi://host/t/0", {"device": "iwarp"}, "write iser://"),
        ("iscsi://host/t/0", {"data_digest": "md5"}, "crc32c or none"),
        ("iscsi://host/t/16384", {}, "bad LUN"),
    ],
)
def test_bad_option_is_explained(url, options, complaint):
    with pytest.raises(UrlError, match=complaint):
        parse_source(url, **options)


@pytest.mark.parametrize(
    ("content", "secret"),
    [(b" s \n", b" s "), (b"\xef\xbb\xbfs\r\n", b"s"), (b"s\n\n", b"s"), (b"s", b"s")],
)
def test_secret_file_loses_only_its_mark_and_line_end(tmp_path, content, secret):
    (tmp_path / "secret").write_bytes(content)
    assert read_secret(tmp_path / "secret") == secret


@pytest.mark.parametrize("content", [b"", b"\r\n", b"s" * 4097])
def test_empty_or_huge_secret_file_is_refused(tmp_path, content):
    (tmp_path / "secret").write_bytes(content)
    with raises_errno(errno.EINVAL):
        read_secret(tmp_path / "secret")
