#!/usr/bin/env bash
# What systemd.sh runs on the machine that it has booted. It changes users and services, so run it nowhere else.
set -eEuo pipefail
[[ -f /run/manual.sh ]] || { echo "run tests/deployment/systemd.sh instead" >&2; exit 2; }
trap 'echo "FAILED at line $LINENO: $BASH_COMMAND"; journalctl --no-pager -n 60' ERR
PATH=/opt/kvd/bin:$PATH

property() { systemctl show --value -p "$2" "$1"; }

eventually() {
    for _ in $(seq 300); do
        "$@" &>/dev/null && return
        sleep 1
    done
    return 1
}

attached() { kvd clients | grep -q SmolLM2; }

# Prints the reply's text, and then the tiers that its prompt came from.
chat() {
    curl -fsS -X POST 127.0.0.1:8000/reset_prefix_cache >/dev/null
    python3 - <<'END'
import json, urllib.request
question = "".join(f"Shelf {n} holds {n * 7} books. " for n in range(30)) + "How many books does shelf 3 hold?"
body = {"messages": [{"role": "user", "content": question}], "max_tokens": 8, "temperature": 0}
headers = {"Content-Type": "application/json"}
request = urllib.request.Request("http://127.0.0.1:8000/v1/chat/completions", json.dumps(body).encode(), headers)
reply = json.load(urllib.request.urlopen(request))
print(repr(reply["choices"][0]["message"]["content"]), "from", *reply["usage"]["prompt_tokens_details"]["cached_tokens_by_tier"])
END
}

expect_hit() {
    eventually attached
    reply=$(chat)
    echo "$2: $reply"
    [[ $reply == "$cold $1" ]]
}

bash -ex /run/manual.sh
eventually attached
cold=$(chat)
echo "cold: $cold"
expect_hit ram "again"

engine=$(property inferd@chat MainPID)
systemctl restart kvd
expect_hit ram "after kvd's restart"

daemon=$(property kvd MainPID)
kill -STOP "$daemon"
replaced() { [[ $(property kvd MainPID) != "$daemon" ]] && kvd status; }
eventually replaced
journalctl --no-pager -u kvd | grep 'Watchdog timeout'
expect_hit ram "after the watchdog replaced a stopped kvd"

kvd flush
systemctl stop kvd
kvd purge
systemctl start kvd
expect_hit disk "after a purge"
[[ $(property inferd@chat MainPID) == "$engine" ]]

daemon=$(property kvd MainPID)
systemctl restart inferd@chat
expect_hit ram "after inferd's restart"
[[ $(property kvd MainPID) == "$daemon" ]]

# An ordinary user who starts kvd by hand is warned, and the remedy that the warning names keeps the pool.
useradd --create-home --shell /bin/bash operator-of-kvd
cp -r /var/cache/kvd /tmp/compiled && chown -R operator-of-kvd /tmp/compiled
serve_and_log_out() {
    systemd-run --quiet --wait --uid=operator-of-kvd -p PAMName=login -p StandardOutput=truncate:/tmp/log \
        -E NUMBA_CACHE_DIR=/tmp/compiled -E KVD_DIR=/dev/shm/mine -E KVD_RAM=8M -E PATH bash -ec \
        'kvd doctor; kvd serve & until kvd status &>/dev/null; do kill -0 $!; sleep 1; done; kill $!; wait $!'
}
serve_and_log_out
[[ $(grep -c 'will delete the pool' /tmp/log) == 2 ]]
eventually test ! -e /dev/shm/mine/segment-0
echo "ok: logind deleted an ordinary user's pool, as doctor and the start had warned"
loginctl enable-linger operator-of-kvd
serve_and_log_out
[[ $(</tmp/log) != *'will delete the pool'* ]]
sleep 20 # twice logind's delay
test -e /dev/shm/mine/segment-0
echo "ok: with lingering there is no warning, and the pool stays"
echo "all checks passed"
sleep 1 # Ending this script ends the machine, and with it the reader of its output.
