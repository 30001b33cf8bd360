"""The C extension. Everything else is in pyproject.toml."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "rdma.iwarp._fpdu",
            sources=["rdma/iwarp/_fpdu.c"],
            depends=["rdma/iwarp/crc32c.h"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=["-O3"],
            py_limited_api=True,
            optional=True,  # without a compiler, its Python twin serves
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
