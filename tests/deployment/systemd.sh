#!/usr/bin/env bash
# Installs kvd and inferd with the commands of docs/systemd.md, boots systemd, and runs systemd_checks.sh under it.
#
# It needs root, about 4 GiB of memory, and Debian's systemd, dbus, libpam-systemd, python3-venv and curl. The machine is
# a throwaway copy of this one's root file system, in namespaces and a control group of its own: it shares no process,
# mount, network or /dev/shm with the host, and sees /sys and the kernel's settings read-only.
set -euo pipefail
script=$(realpath "$0")
repository=$(realpath "$(dirname "$script")/../..")

make_root() {
    mount -t tmpfs scratch "$1"
    mkdir "$1"/{upper,work,root}
    mount -t overlay root -o "lowerdir=/,upperdir=$1/upper,workdir=$1/work" "$1/root"
    cd "$1/root"
    # None of the host's own services, mounts or earlier installs may come along.
    rm -rf etc/systemd/system etc/fstab etc/crypttab etc/kvd etc/inferd opt/kvd var/lib/{kvd,inferd} var/lib/systemd/linger
    rm -f etc/resolv.conf && cat /etc/resolv.conf >etc/resolv.conf
    for folder in run tmp dev; do mount -t tmpfs -o mode=755 "$folder" "$folder"; done
    mkdir dev/{shm,pts} run/checkout
    chmod 1777 tmp
    mount -t tmpfs shm dev/shm
    mount -t devpts -o newinstance,ptmxmode=666 pts dev/pts
    ln -s pts/ptmx dev/ptmx
    ln -s /proc/self/fd dev/fd
    cp -a /dev/{null,zero,full,random,urandom,tty} dev/
    mount -t proc proc proc
    mount --bind -o ro proc/sys proc/sys
    mount -t sysfs -o ro sys sys
    mount -t cgroup2 groups sys/fs/cgroup
    git -C "$repository" ls-files -z --cached --others --exclude-standard | tar -C "$repository" --null -cT - | tar -xC run/checkout
    mkdir .host
    pivot_root . .host
    cd /run/checkout
    umount --lazy /.host
}

install_as_the_manual_says() {
    # No GPU's extra, the tested versions, and a Python outside /root. What needs a running systemd waits for the checks.
    export PATH=/usr/sbin:/usr/bin:/sbin:/bin PIP_CONSTRAINT=$PWD/constraints.txt PIP_QUIET=1 PIP_NO_CACHE_DIR=1
    unset PYTHONPATH
    sed -n '/^## Install/,/^## /p' docs/systemd.md | sed -n '/^```sh/,/^```$/{/```/d;s/\[cu13\]//;p}' >/run/manual.sh
    sed '/^systemd-sysusers/,$d' /run/manual.sh | bash -ex
    sed -i -n '/^systemd-sysusers/,$p' /run/manual.sh
    # The booted machine has no network, so its model is fetched now.
    source <(grep ^MODEL= /etc/inferd/chat.env)
    HF_HOME=/var/lib/inferd/.cache/huggingface /opt/kvd/bin/python - "$MODEL" <<'END'
import sys, huggingface_hub
huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=["*.safetensors", "*.txt", "*.json"], ignore_patterns="*/*")
END
    sed -i 's/^OPTIONS=.*/& --kv-cache-memory-bytes 512M/; $a HF_HUB_OFFLINE=1' /etc/inferd/chat.env
    sed -i 's/^# ram = .*/ram = "256M"/' /etc/kvd/kvd.toml
}

boot() {
    cat >/etc/systemd/system/checks.service <<'END'
[Unit]
Wants=dbus.service systemd-logind.service systemd-user-sessions.service
After=dbus.service systemd-logind.service systemd-user-sessions.service
SuccessAction=exit-force
FailureAction=exit-force
[Service]
Type=exec
ExecStart=/bin/bash /run/checkout/tests/deployment/systemd_checks.sh
StandardOutput=file:/run/output
END
    # These act on the kernel or its devices, which are the host's.
    for unit in systemd-{modules-load,sysctl,binfmt,udevd,udev-trigger,random-seed,timesyncd,pstore,remount-fs}.service \
        proc-sys-fs-binfmt_misc.{mount,automount} dev-{hugepages,mqueue}.mount systemd-journald-audit.socket timers.target; do
        ln -s /dev/null "/etc/systemd/system/$unit"
    done
    mkfifo /run/output
    cat <>/run/output &
    exec env -i container=other unshare --net \
        setpriv --bounding-set=-sys_module,-sys_time,-sys_rawio,-syslog,-audit_control,-audit_read,-wake_alarm \
        /lib/systemd/systemd --unit=checks.service </dev/null
}

case ${1:-} in
inside)
    make_root "$2"
    install_as_the_manual_says
    boot
    ;;
*)
    scratch=$(mktemp -d)
    group=$(findmnt -nft cgroup2 -o TARGET)$(sed -n 's/^0:://p' /proc/self/cgroup)/kvd-systemd-test-$$
    mkdir "$group"
    trap 'rmdir "$scratch"; find "$group" -depth -type d -delete' EXIT
    (
        echo $BASHPID >"$group/cgroup.procs"
        exec unshare --mount --pid --ipc --uts --cgroup --kill-child "$script" inside "$scratch"
    )
    ;;
esac
