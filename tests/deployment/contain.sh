#!/usr/bin/env bash
# contain.sh USER_ID SHARED_FOLDER COMMAND...: runs a command as a strict container would, without a container runtime.
#
# It gets its own PID, mount and IPC namespaces, a user without a name or a home, and a read-only root that holds the
# system's folders and those in $VISIBLE. It can write only to the shared folder, at /kvd, and to its own /dev/shm.
set -euo pipefail
[[ $$ == 1 ]] || exec unshare --mount --pid --ipc --kill-child "$0" "$@"
user=$1 shared=$2
shift 2

root=$shared.root
mkdir -p "$root"
mount -t tmpfs -o mode=755 root "$root"
cd "$root"
IFS=: read -ra visible <<<"/usr:/etc:/bin:/sbin:/lib:/lib64:/sys:$VISIBLE"
for folder in "${visible[@]}"; do
    [[ -d $folder ]] || continue
    mkdir -p ".$folder"
    mount --bind -o ro "$folder" ".$folder"
done
mkdir -p kvd proc dev/shm tmp
mount --bind "$shared" kvd
mount -t proc proc proc
mount -t tmpfs -o size=64m,noexec,nosuid shm dev/shm
for device in null zero random urandom; do
    touch "dev/$device"
    mount --bind "/dev/$device" "dev/$device"
done
mount -o remount,ro "$root"
# Changing the user clears the signal that ends this process along with its parent.
exec chroot "$root" setpriv --reuid "$user" --regid "$user" --groups "$(stat -c %g "$shared")" --pdeathsig KILL \
    --no-new-privs --bounding-set -all env -i HOME=/ PATH=/usr/bin:/bin PYTHONPATH="$PYTHONPATH" "$@"
