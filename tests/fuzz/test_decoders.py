"""Every `Layout` and `Codec` in the product, found by looking, against construct on any bytes."""

import importlib
import pkgutil

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import rdma
import ulps
from rdma.layout import Layout
from tests.rdma.test_layout import named
from tests.rpc.test_codec import by_codec, by_construct
from ulps import targets
from ulps.nfs.v4.wire.compound import Operation
from ulps.rpc.codec import VERBATIM, Codec
from ulps.rpc.messages import Procedure

WORDS = [number.to_bytes(4) for number in (0, 0, 0, 0, 0, 1, 1, 1, 2, 3, 4, 8, 2**31, 2**32 - 1)]


def decoders_in(value):
    if isinstance(value, Layout | Codec) and value is not VERBATIM:
        yield value
    elif isinstance(value, Procedure):
        yield from decoders_in([value.arguments, value.results])
    elif isinstance(value, Operation):
        yield from (value.arguments, value.reply)
    elif type(value) in (dict, list, tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from decoders_in(item)


@pytest.fixture(scope="module")
def decoders():
    names = {
        module.name
        for package in (rdma, ulps, targets)
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        if not module.name.endswith("__main__") and not module.name.startswith("ulps.fuse")
    }
    modules = map(importlib.import_module, sorted(names))
    found = (decoders_in(list(vars(module).values())) for module in modules)
    return list(dict.fromkeys(decoder for each in found for decoder in each))


@settings(max_examples=8, phases=[Phase.generate])
@given(st.randoms(use_true_random=True))
def test_every_layout_equals_its_construct(decoders, generator):
    layouts = [decoder for decoder in decoders if isinstance(decoder, Layout)]
    assert len(layouts) > 80
    for layout in layouts:
        data = generator.randbytes(layout.size)
        assert layout.parse(data)._asdict() == named(layout.construct.parse(data))
        with pytest.raises(ValueError, match="needs"):
            layout.parse(data[: generator.randrange(layout.size)])


@settings(max_examples=15, phases=[Phase.generate])
@given(st.randoms(use_true_random=True))
def test_every_codec_equals_its_construct(decoders, generator):
    codecs = [decoder for decoder in decoders if isinstance(decoder, Codec)]
    assert len(codecs) > 100
    for codec in codecs:
        data = b"".join(generator.choices(WORDS, k=generator.randrange(64)))
        assert by_codec(codec, data) == by_construct(codec, data)
