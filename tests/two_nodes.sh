#!/bin/sh
# Runs the NUMA tests on two nodes, in an emulated x86-64 machine that sees this one's files read-only.
#
#   apt-get install qemu-system-x86 busybox-static cpio
#   tests/two_nodes.sh /boot/vmlinuz-VERSION /lib/modules/VERSION
#
# Any kernel with NUMA and 9p will do, such as Debian's. It need not be installed: `dpkg-deb -x` is enough.
set -eu
kernel=${1:?give a kernel image} modules=${2:?give the folder of its modules}
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d -p /var/tmp)
trap 'rm -rf "$work"' EXIT
cd "$root"

# Compiling under emulation takes very long, so a first run here fills a cache with code that any CPU runs.
environment="NUMBA_CPU_NAME=generic NUMBA_CPU_FEATURES= PYTEST_DISABLE_PLUGIN_AUTOLOAD=1"
tests=".venv/bin/python -m pytest -q -p no:cacheprovider -W ignore tests/shm/test_numa.py tests/kvd/test_numa_placement.py"
env $environment NUMBA_CACHE_DIR="$work/numba" $tests

mkdir "$work/initrd"
cp "$(command -v busybox)" "$work/initrd/"
needed="virtio virtio_ring virtio_pci_modern_dev virtio_pci_legacy_dev virtio_pci netfs fscache 9pnet 9pnet_virtio 9p"
for name in $needed; do
    find "$modules" -name "$name.ko*" -exec cp {} "$work/initrd/$name.ko" \;
done
cat > "$work/initrd/init" <<END
#!/busybox sh
/busybox mkdir /bin /host && /busybox --install -s /bin && export PATH=/bin:/usr/bin
# Twice, because which of them needs which differs between kernels.
for name in $needed $needed; do insmod /\$name.ko 2> /dev/null; done
mount -t 9p -o trans=virtio,ro,cache=loose,msize=262144 host /host
mount -t proc none /host/proc && mount -t sysfs none /host/sys && mount -t devtmpfs none /host/dev
mkdir /host/dev/shm /host/dev/huge && mount -t tmpfs none /host/dev/shm && mount -t hugetlbfs none /host/dev/huge
cp -a "/host$work/numba" /host/dev/shm/numba
echo "nodes with memory: \$(cat /host/sys/devices/system/node/has_memory)"
[ -d /host/sys/devices/system/node/node1 ] && chroot /host /bin/sh -c "cd '$root' && $environment TMPDIR=/dev/shm \\
    NUMBA_CACHE_DIR=/dev/shm/numba TEST_HUGETLBFS=/dev/huge TEST_PCI_DEVICE_ON_NODE_1=0000:80:00.0 $tests"
echo "exit status: \$?"
poweroff -f
END
chmod +x "$work/initrd/init"
(cd "$work/initrd" && find . | cpio --quiet -o -H newc) > "$work/initrd.cpio"

qemu-system-x86_64 -machine q35 -cpu max -smp 2,sockets=2 -m 2G -nographic -no-reboot -nic none -monitor none \
    -object memory-backend-ram,id=first,size=1G -numa node,nodeid=0,cpus=0,memdev=first \
    -object memory-backend-ram,id=second,size=1G -numa node,nodeid=1,cpus=1,memdev=second \
    -device pxb-pcie,id=far,bus_nr=128,numa_node=1,bus=pcie.0 -device pcie-root-port,bus=far,chassis=1 \
    -fsdev local,id=host,path=/,security_model=none,readonly=on,multidevs=remap \
    -device virtio-9p-pci,fsdev=host,mount_tag=host,bus=pcie.0 \
    -kernel "$kernel" -initrd "$work/initrd.cpio" -append "console=ttyS0 quiet panic=-1 hugepages=32" \
    < /dev/null | tee "$work/console"
grep -q "exit status: 0" "$work/console"
