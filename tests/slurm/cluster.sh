#!/usr/bin/env bash
# Runs a command beside a one-node Slurm of its own: cluster.sh COMMAND...
# The daemons have their own network, mounts and processes. They use no cgroup, and end when the command does.
set -euo pipefail

if ((EUID != 0)) || ! hash slurmd slurmctld munged ip 2>/dev/null; then
    echo "this needs root and Debian's Slurm; as root, run: scripts/system_packages.sh slurm" >&2
    exit 1
fi
if (($$ != 1)); then
    exec unshare --net --mount --uts --pid --fork --kill-child --mount-proc "$0" "$@"
fi

hostname node
ip link set lo up
# Slurm looks up addresses only if the machine has one besides loopback's own.
ip address add 192.0.2.1/32 dev lo
mount -t tmpfs -o mode=755 none /run
mount -t tmpfs none /sys/fs/cgroup
state=/run/slurm
mkdir -p "$state/spool" /run/munge
printf '127.0.0.1 localhost\n192.0.2.1 node\n' >/run/hosts
mount --bind /run/hosts /etc/hosts

export SLURM_CONF=$state/slurm.conf
echo "CgroupPlugin=cgroup/v1" >"$state/cgroup.conf"
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=node
SlurmUser=root
StateSaveLocation=$state
SlurmdSpoolDir=$state/spool
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd.log
# A requeued job waits for this long.
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
$(slurmd -C | head -n 1)
PartitionName=normal Nodes=node Default=YES
PartitionName=with-grace Nodes=node PreemptMode=CANCEL GraceTime=30
PartitionName=urgent Nodes=node PriorityTier=2
CONF

mungekey --create --keyfile "$state/munge.key"
munged --force --key-file "$state/munge.key" --log-file "$state/munged.log" --seed-file "$state/munge.seed"
slurmctld
slurmd
for _ in {1..60}; do
    if [[ $(sinfo --noheader --partition normal --format %T) == idle ]]; then
        "$@"
        exit
    fi
    sleep 0.5
done
tail -n 20 "$state"/*.log >&2
echo "Slurm did not come up" >&2
exit 1
