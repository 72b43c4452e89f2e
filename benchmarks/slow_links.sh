#!/usr/bin/env bash
# Runs a command beside the hosts h1 to hN, each of which sends at RATE: slow_links.sh N RATE COMMAND...
# The hosts are network namespaces around one router, where the command runs. The real network is not touched.
set -euo pipefail

if [[ -z ${SLOW_LINKS:-} ]]; then
    SLOW_LINKS=1 exec unshare --map-root-user --net --mount --uts "$0" "$@"
fi
count=$1 rate=$2
shift 2

hostname router
mount -t tmpfs none /run
ip link set lo up
echo 1 >/proc/sys/net/ipv4/ip_forward
printf '127.0.0.1 localhost\n192.0.2.254 router\n' >/run/hosts
for n in $(seq "$count"); do
    echo "192.0.2.$n h$n" >>/run/hosts
    ip netns add "h$n"
    ip link add name "to$n" type veth peer name wire netns "h$n"
    ip address add 192.0.2.254/24 dev "to$n" noprefixroute
    ip link set "to$n" up
    ip route add "192.0.2.$n" dev "to$n"
    ip -netns "h$n" -batch - <<SETUP
link set lo up
address add 192.0.2.$n/24 dev wire noprefixroute
link set wire up
route add 192.0.2.254 dev wire
route add default via 192.0.2.254
SETUP
    tc -netns "h$n" qdisc add dev wire root tbf rate "$rate" burst 128k latency 20ms
done
mount --bind /run/hosts /etc/hosts

cat >/run/ssh <<'SSH'
#!/bin/sh
while [ "${1#h}" = "$1" ]; do shift; done
exec ip netns exec "$1" unshare --uts sh -c 'hostname "$0"; exec sh -c "$*"' "$@"
SSH
chmod +x /run/ssh
# A host has all of this machine's cores in sight, so each rank is told to use one.
PATH=/run:$PATH TF_NUM_INTRAOP_THREADS=1 TF_NUM_INTEROP_THREADS=1 exec "$@"
