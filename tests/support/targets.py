"""Running `ulps target` as a user would."""

from urllib.parse import unquote, urlsplit

from tests.support.commands import ULPS, ServerProcess
from tests.support.transports import TRANSPORTS, device_options, disk_url


class Target(ServerProcess):
    """`ulps target ARGUMENTS...` (images, then options) for the length of a block."""

    def __init__(self, *arguments, host="127.0.0.1", ulps=(ULPS,), env=None, devices=TRANSPORTS):
        arguments = *arguments, *device_options(arguments, devices)
        super().__init__([*ulps, "target", *arguments], host=host, env=env)

    @property
    def iqn(self):
        return unquote(urlsplit(self.urls[0]).path.split("/")[1])

    def url(self, transport="iwarp", lun=0, **options):
        return disk_url(transport, self.address, self.iqn, lun, **options)
