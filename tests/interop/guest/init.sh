#!/busybox sh
# Process 1. The root becomes the host's files, read-only, under a throw-away overlay.
for module in /modules/*; do /busybox insmod "$module"; done
/busybox mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
/busybox mount -t tmpfs tmpfs /rw
/busybox mkdir /rw/upper /rw/work
/busybox mount -t overlay -o lowerdir=/host,upperdir=/rw/upper,workdir=/rw/work overlay /new
/busybox cp /busybox /boot.sh /answer.sh /new/
exec /busybox switch_root /new /busybox sh /boot.sh
