"""Runs a command in an emulated guest that has real verbs, by Soft-RoCE, and no network but its own.

    python tests/guest/boot.py COMMAND...

The guest runs Debian's kernel on this machine's /usr and /etc and this checkout, all read-only.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KERNEL = Path(sys.prefix, "guest-kernel")
MODULES = ["virtio_pci", "9pnet_virtio", "9p", "crc32_generic", "dummy", "rdma_rxe"]
SHARED = [Path("/usr"), Path("/etc"), ROOT]
LIMIT_S = 3000
PATH = f"{Path(sys.executable).parent}:/usr/bin:/usr/sbin"

INIT = """#!/busybox sh
set -e
trap 'echo "guest exit status: $?"; /busybox poweroff -f' EXIT
/busybox mkdir -p /proc /sys /dev /tmp
/busybox mount -t proc none /proc
/busybox mount -t sysfs none /sys
/busybox mount -t devtmpfs none /dev
/busybox mkdir /dev/shm
for module in {modules}; do /busybox insmod /$module; done
{mounts}
for folder in bin sbin lib lib64; do /busybox ln -s usr/$folder /$folder; done
export PATH={path} HOME=/tmp PYTHONDONTWRITEBYTECODE=1 KVRATCHET_GUEST=1
ulimit -l unlimited
/bin/ip link set lo up
/bin/ip link add d0 mtu 9000 type dummy
/bin/ip address add 10.7.0.1/24 dev d0
/bin/ip link set d0 up
rdma link add rxe0 type rxe netdev d0
cd {root}
{command}
"""


def output(*command, **options):
    """Run a command, and return its standard output."""
    return subprocess.check_output(command, text=True, env=os.environ | {"PATH": PATH}, **options)


def unpack_kernel():
    """Download Debian's kernel package, and unpack it into `KERNEL`."""
    package = re.search(r"Depends: (linux-image-\S+)", output("apt-cache", "depends", "linux-image-amd64"))[1]
    with tempfile.TemporaryDirectory(dir=KERNEL.parent) as folder:
        output("apt-get", "-qq", "download", package, cwd=folder)
        output("dpkg", "-x", next(Path(folder).glob("*.deb")), tree := Path(folder, "tree"))
        if (tree / "usr/lib/modules").exists():
            (tree / "lib").symlink_to("usr/lib")
        output("depmod", "-b", tree, package.removeprefix("linux-image-"))
        tree.rename(KERNEL)


def make_initramfs(folder, version, command):
    """Build an initramfs in `folder` that sets up Soft-RoCE, runs the command and powers off."""
    needs = output("modprobe", "-d", KERNEL, "-S", version, "--all", "--show-depends", *MODULES)
    modules = [Path(path) for path in dict.fromkeys(re.findall(r"^insmod (\S+)", needs, re.MULTILINE))]
    for file in [*modules, Path("/bin/busybox")]:
        shutil.copy(file, folder)
    mount = "/busybox mkdir -p {1}; /busybox mount -t 9p -o ro,cache=loose,msize=512000 share{0} {1}"
    (folder / "init").write_text(
        INIT.format(
            modules=" ".join(module.name for module in modules),
            mounts="\n".join(mount.format(index, shlex.quote(str(path))) for index, path in enumerate(SHARED)),
            path=shlex.quote(PATH),
            root=shlex.quote(str(ROOT)),
            command=shlex.join(command),
        )
    )
    (folder / "init").chmod(0o755)
    output(
        "/bin/busybox", "cpio", "-o", "-H", "newc", "-F", "initramfs", input="\n".join(os.listdir(folder)), cwd=folder
    )
    return folder / "initramfs"


def main(command):
    """Run the command in the guest. Return its exit status, or a message if the guest stopped early."""
    if not KERNEL.exists():
        unpack_kernel()
    [image] = (KERNEL / "boot").glob("vmlinuz-*")
    with tempfile.TemporaryDirectory() as folder:
        initramfs = make_initramfs(Path(folder), image.name.removeprefix("vmlinuz-"), command)
        # Libraries use AVX where the processor has it, and emulating that is slower than doing without.
        qemu = f"timeout {LIMIT_S} qemu-system-x86_64 -accel tcg,tb-size=1024 -cpu Westmere -smp 2 -m 3G".split()
        qemu += ["-nic", "none", "-display", "none"]
        qemu += ["-serial", "stdio", "-no-reboot", "-kernel", image, "-initrd", initramfs]
        qemu += ["-append", "console=ttyS0 quiet loglevel=1 panic=-1 mitigations=off init_on_alloc=0 norandmaps"]
        for index, path in enumerate(SHARED):
            share = f"path={str(path).replace(',', ',,')},mount_tag=share{index}"
            qemu += ["-virtfs", f"local,{share},security_model=none,readonly=on,multidevs=remap"]
        status = "the guest stopped before the command had ended"
        with subprocess.Popen(qemu, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, errors="replace") as guest:
            for line in guest.stdout:
                print(line, end="", flush=True)
                if ended := re.search(r"guest exit status: (\d+)$", line):
                    status = int(ended[1])
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
