"""Debian's kernel with siw, unpacked into a cache and never installed, and its initramfs."""

import fcntl
import lzma
import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.commands import run

CACHE = Path(os.environ.get("ULPS_KERNEL_CACHE", "/var/cache/linux-peer"))
GUEST_SCRIPTS = Path(__file__).with_name("guest")
SERIES = "6.12"
BOOT_MODULES = ["virtio_net", "9pnet_virtio", "9p", "overlay"]
STEP_TIMEOUT = 600


@dataclass(frozen=True)
class Kernel:
    root: Path

    @property
    def image(self):
        return next(self.root.glob("boot/vmlinuz-*"))

    @property
    def modules(self):
        return next(self.root.glob("lib/modules/*"))


def cached_kernel():
    """The first call on a machine downloads and builds for about two minutes."""
    kernel = Kernel(CACHE / "kernel")
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # one pytest process builds while the others wait
        if kernel.root.exists():
            return kernel
        with tempfile.TemporaryDirectory(dir=CACHE) as directory:
            build = Path(directory)
            version = unpack_packages(build)
            fresh = Kernel(build / "kernel")
            build_siw(build, version, fresh.modules)
            run("depmod", "-b", fresh.root, fresh.modules.name, timeout=STEP_TIMEOUT)
            fresh.root.rename(kernel.root)  # last, so an interrupted build is never used
    return kernel


def unpack_packages(build):
    run("apt-get", "update", timeout=STEP_TIMEOUT)
    depends = run("apt-cache", "depends", f"linux-image-{SERIES}-amd64").stdout
    version = re.search(r"linux-image-(\d\S+\d)-amd64", depends.partition("\n")[2])[1]
    packages = [
        f"linux-image-{version}-amd64",
        f"linux-headers-{version}-amd64",
        f"linux-headers-{version}-common",
        f"linux-kbuild-{version}",
        f"linux-source-{SERIES}",
    ]
    run("apt-get", "download", *packages, cwd=build, timeout=STEP_TIMEOUT)
    for package in build.glob("*.deb"):
        destination = build / "kernel" if package.name.startswith("linux-image") else build
        run("dpkg", "-x", package, destination, timeout=STEP_TIMEOUT)
    return version


def build_siw(build, version, modules):
    """Debian ships siw's source but not the module."""
    source = build / "siw"
    source.mkdir()
    archive = build / f"usr/src/linux-source-{SERIES}.tar.xz"
    only_siw = ["--strip-components=5", "--wildcards", "*/drivers/infiniband/sw/siw/*"]
    run("tar", "-xf", archive, "-C", source, *only_siw, timeout=STEP_TIMEOUT)
    headers = build / f"usr/src/linux-headers-{version}-amd64"
    common = build / f"usr/src/linux-headers-{version}-common"
    (headers / "Makefile").write_text(f"include {common}/Makefile\n")
    (headers / "vmlinux").unlink(missing_ok=True)  # skips BTF, which needs pahole
    make = ["make", f"-j{os.cpu_count()}", "-C", headers, f"M={source}", "CONFIG_RDMA_SIW=m"]
    run(*make, "modules", timeout=STEP_TIMEOUT)
    run("strip", "--strip-debug", "-o", modules / "siw.ko", source / "siw.ko")


def build_initramfs(kernel, directory):
    root = directory / "initramfs"
    for name in ("modules", "host", "rw", "new"):
        (root / name).mkdir(parents=True)
    shutil.copy("/bin/busybox", root)
    plan = run("modprobe", "-d", kernel.root, "-S", kernel.modules.name, "-aD", *BOOT_MODULES)
    for index, path in enumerate(dict.fromkeys(re.findall(r"insmod (\S+)", plan.stdout))):
        (root / f"modules/{index:02}.ko").write_bytes(lzma.decompress(Path(path).read_bytes()))
    for script, name in ("init.sh", "init"), ("boot.sh", "boot.sh"), ("answer.sh", "answer.sh"):
        shutil.copy(GUEST_SCRIPTS / script, root / name).chmod(0o755)
    archive = directory / "initrd"
    run("sh", "-c", 'find . | cpio -o -H newc > "$0"', archive, cwd=root)
    return archive
