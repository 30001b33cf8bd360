"""The transports that every upper-layer test runs over."""

from urllib.parse import urlsplit

# Keys are the names that `--device` takes.
NFS_URLS = {
    "iwarp": "nfs+rdma://{address}/{path}?device=iwarp",
    "tcp": "nfs://{address}/{path}",
}
TRANSPORTS = list(NFS_URLS)


def nfs_url(transport, address, path="", **query):
    """The URL of `path` (already escaped) on the server at `address`, which is HOST[:PORT]."""
    url = NFS_URLS[transport].format(address=address, path=path.lstrip("/"))
    for key, value in query.items():
        url += f"{'&' if '?' in url else '?'}{key}={value}"
    return url


def address_of(url):
    return urlsplit(str(url)).netloc
