#!/bin/sh
# Boots systemd on a throwaway overlay of this machine. It runs as the first process of new
# namespaces. Arguments: an empty folder, and the folders to show inside, read-only.
set -eu
[ $$ = 1 ]
scratch=$1 root=$1/root
shift

mount -t tmpfs tmpfs "$scratch"
mkdir "$scratch/upper" "$scratch/work" "$root"
mount -t overlay overlay -o "lowerdir=/,upperdir=$scratch/upper,workdir=$scratch/work" "$root"
cd "$root"

mount -t proc proc proc
mount -o bind,ro proc/sys proc/sys
mount -t sysfs -o ro sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
for folder in dev run tmp etc/systemd/system; do
    mount -t tmpfs -o mode=755 tmpfs $folder
done
chmod 1777 tmp
for device in null zero full random urandom; do
    touch dev/$device
    mount --bind /dev/$device dev/$device
done
ip link set lo up

number=0
for folder; do
    mkdir -p opt/shown/$number
    mount -o bind,ro "$folder" opt/shown/$number
    number=$((number + 1))
done

mkdir .host
pivot_root . .host
umount --lazy /.host
mount --make-rshared / # systemd hands credentials over in a mount.

# Whatever the machine itself has installed is not part of the test.
rm -rf etc/pipeline* etc/*.d/pipeline* var/lib/pipeline* var/cache/pipeline opt/pipeline var/log/journal

# Only the journal starts: none of the units that set up real hardware can even be found.
mkdir run/units
for target in sysinit basic multi-user; do
    echo '[Unit]' > run/units/$target.target
done
echo 'Wants=systemd-journald.service' >> run/units/multi-user.target
cp lib/systemd/system/systemd-journald.service lib/systemd/system/systemd-journald.socket run/units
printf '[Journal]\nReadKMsg=no\nAudit=\n' > etc/systemd/journald.conf

exec setpriv --bounding-set=-sys_module,-sys_time,-sys_boot,-sys_rawio,-audit_control \
    env -i container=test SYSTEMD_UNIT_PATH=/etc/systemd/system:/run/units \
    SYSTEMD_GENERATOR_PATH=/nonexistent /lib/systemd/systemd --unit=multi-user.target
