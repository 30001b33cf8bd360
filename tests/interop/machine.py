"""Booting the guest in QEMU, in a network that holds only it and the tests."""

import os
import subprocess
from contextlib import contextmanager

from tests.interop.kernel import build_initramfs
from tests.interop.links import CONTROL, RDMA_LINKS
from tests.interop.linux import CONTROL_PORT, Linux
from tests.support.commands import background, run, wait_until
from tests.support.namespaces import ip, private_network

QEMU = ["qemu-system-x86_64", "-nodefaults", "-no-reboot", "-display", "none"]
KVM = ["-accel", "kvm", "-cpu", "host"]
EMULATION = ["-accel", "tcg", "-cpu", "Nehalem"]
# Without norandmaps, the emulator translates each program anew whenever it starts.
QUICK = "norandmaps mitigations=off init_on_alloc=0 no_timer_check"
KVM_PROBE_TIMEOUT = 4
BOOT_TIMEOUT = 240
HOST_FILES = "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"


def kvm_works(kernel):
    """A nested machine may open /dev/kvm and still not run a kernel, so boot one to its panic."""
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return False
    probe = ["-m", 256, "-serial", "stdio", "-kernel", kernel.image]
    probe += ["-append", "console=ttyS0 quiet panic=-1"]
    try:
        done = run(*QEMU, *KVM, *probe, check=False, text=False, timeout=KVM_PROBE_TIMEOUT)
    except subprocess.TimeoutExpired:
        return False
    return b"Unable to mount root" in done.stdout


def plug_in(link):
    """Make the host's end of a link and return QEMU's options for the other."""
    tap = f"tap{link.number}"
    ip("tuntap", "add", tap, "mode", "tap")
    for address in (link.host, link.second_host):
        ip("addr", "add", f"{address}/24", "dev", tap)
    ip("addr", "add", f"{link.host6}/64", "dev", tap, "nodad")
    ip("link", "set", tap, "mtu", link.mtu, "up")
    # Without vnet_hdr the link has no offloads: segments are those that a wire would carry.
    backend = f"tap,id={tap},ifname={tap},script=no,downscript=no,vnet_hdr=off"
    return ["-netdev", backend, "-device", f"virtio-net-pci,netdev={tap},romfile="]


def add_rdma_devices(linux):
    linux.run("modprobe -a crc32c_generic crc32_generic rdma_ucm")
    for link in RDMA_LINKS:
        linux.run(f"""
            ip link set eth{link.number} mtu {link.mtu} up
            ip addr add {link.guest}/24 dev eth{link.number}
            ip addr add {link.guest6}/64 dev eth{link.number} nodad
            modprobe rdma-link-{link.driver}
            rdma link add {link.guest_device} type {link.driver} netdev eth{link.number}
        """)


@contextmanager
def boot(kernel, directory):
    console = directory / "console"
    settings = f"modules={kernel.modules} address={CONTROL.guest} port={CONTROL_PORT}"
    command = ["setpriv", "--pdeathsig", "KILL", *QEMU, *(KVM if kvm_works(kernel) else EMULATION)]
    command += ["-m", 2048, "-serial", f"file:{console}", "-virtfs", HOST_FILES]
    command += ["-kernel", kernel.image, "-initrd", build_initramfs(kernel, directory)]
    command += ["-append", f"console=ttyS0 loglevel=4 panic=-1 {QUICK} {settings}"]
    with private_network():
        for link in (CONTROL, *RDMA_LINKS):
            command += plug_in(link)
        with background(*command) as qemu:
            linux = Linux(console)
            wait_until(lambda: qemu.poll() is not None or linux.answers(), "Linux", BOOT_TIMEOUT)
            add_rdma_devices(linux)
            linux.take_kernel_errors()  # booting complains of the emulated hardware
            yield linux
