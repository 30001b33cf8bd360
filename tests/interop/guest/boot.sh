# Brings up just enough to take commands. $modules, $address and $port come from the kernel's
# command line.
export PATH=/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8
/busybox mount -t proc proc /proc
/busybox mount -t sysfs sysfs /sys
/busybox mount -t devtmpfs devtmpfs /dev
/busybox mkdir -p /scratch /lib/modules /dev/shm /var/lib/nfs
/busybox ln -s /proc/self/fd /dev/fd
for dir in /run /scratch /dev/shm /var/lib/nfs; do /busybox mount -t tmpfs tmpfs $dir; done
/busybox ln -sfn "$modules" /lib/modules/
/busybox hostname linux-peer
ip link set lo up
ip addr add "$address/24" dev eth0
ip link set eth0 up
ulimit -l unlimited
exec /busybox nc -ll -p "$port" -e /answer.sh
