"""Pieces of configuration files."""

A, B = "iqn.2026-01.test:a", "iqn.2026-01.test:b"
MEMORY = 'memory = true\nsize = "1M"'


def target(name, *luns, keys=""):
    tables = "".join(f"[[target.lun]]\n{lun}\n" for lun in luns or [MEMORY])
    return f'[[target]]\nname = "{name}"\n{keys}\n{tables}'


def export(name, *clients):
    tables = "".join(f"[[export.client]]\n{client}\n" for client in clients)
    return f'[[export]]\npath = "/{name}"\ndirectory = "{name}"\n{tables}'


def image(name, keys=""):
    return f'path = "{name}"\nsize = "1MiB"\n{keys}'
