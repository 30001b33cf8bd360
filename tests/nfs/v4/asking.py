"""Steps and questions about attributes and listings, for a `Speaker`."""

from ulps.nfs.v4.wire import operations as ops
from ulps.nfs.v4.wire.attributes import Attribute, mask_of, named_by, pack, unpack
from ulps.nfs.v4.wire.basics import ANONYMOUS


def mask(*names):
    return mask_of(*(Attribute[name.upper()] for name in names))


def packed(**values):
    bits = mask(*values)
    return pack(bits, [values[attribute.name.lower()] for attribute in named_by(bits)])


def unpacked(attributes):
    names = (attribute.name.lower() for attribute in named_by(attributes.mask))
    return dict(zip(names, unpack(attributes), strict=True))


def setting(**values):
    return ops.SETATTR, (ANONYMOUS, packed(**values))


def reading(offset, length, state=ANONYMOUS):
    return ops.READ, (state, offset, length)


def writing(data, offset=0, stability=0, state=ANONYMOUS):
    return ops.WRITE, (state, offset, stability, data)


def listing(*names, cookie=0, size=8192):
    return ops.READDIR, (cookie, bytes(8), size, size, mask(*names))


async def ask(speaker, steps, name):
    """One attribute of the file that `steps` lead to."""
    return unpacked(await speaker.ok(*steps, (ops.GETATTR, mask(name))))[name]


async def entries(speaker, steps, *names, size=8192, **options):
    """A whole directory, as attributes by name."""
    found, cookie = {}, 0
    while True:
        page = await speaker.ok(*steps, listing(*names, cookie=cookie, size=size), **options)
        for cookie, name, attributes in page.entries:
            assert cookie > 2
            assert name not in found
            found[name] = unpacked(attributes)
        if page.at_end:
            return found
        assert page.entries
