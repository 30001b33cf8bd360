"""The C extension. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "rdma._loops",
            sources=sorted(glob("rdma/c/*.c")),
            depends=sorted(glob("rdma/c/*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=["-O3", "-fvisibility=hidden"],
            py_limited_api=True,
            optional=True,  # without a compiler, its Python twins serve
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
