"""The transports that every upper-layer test runs over."""

from urllib.parse import urlsplit

# Keys are the names that `--device` takes.
NFS_URLS = {
    "iwarp": "nfs+rdma://{address}/{path}?device=iwarp",
    "roce": "nfs+rdma://{address}/{path}?device=roce",
    "tcp": "nfs://{address}/{path}",
}
DISK_URLS = {
    "iwarp": "iser://{account}{address}/{iqn}/{lun}?device=iwarp",
    "roce": "iser://{account}{address}/{iqn}/{lun}?device=roce",
    "tcp": "iscsi://{account}{address}/{iqn}/{lun}",
}
TRANSPORTS = list(NFS_URLS)
RDMA_TRANSPORTS = [name for name in TRANSPORTS if name != "tcp"]


def transport_of(route):
    """A route is a transport, perhaps with the NFS version to pin after a `+`."""
    return route.partition("+")[0]


def version_of(route):
    return route.partition("+")[2]


def device_options(options, devices):
    """`--device` for each of `devices`, unless `options` make a choice of their own."""
    return [] if "--device" in options else [f"--device={name}" for name in devices]


def nfs_url(route, address, path="", **query):
    """The URL of `path` (already escaped) on the server at `address`, which is HOST[:PORT]."""
    url = NFS_URLS[transport_of(route)].format(address=address, path=path.lstrip("/"))
    return _with_query(url, {"version": version_of(route), **query} if "+" in route else query)


def disk_url(transport, address, iqn, lun=0, *, account=None, **query):
    """The URL of a LUN. `account` is USER%SECRET."""
    account = f"{account}@" if account else ""
    url = DISK_URLS[transport].format(account=account, address=address, iqn=iqn, lun=lun)
    return _with_query(url, query)


def _with_query(url, query):
    for key, value in query.items():
        url += f"{'&' if '?' in url else '?'}{key}={value}"
    return url


def address_of(url):
    return urlsplit(str(url)).netloc
