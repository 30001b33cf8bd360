# open-iscsi, for TCP and iSER, and what a disk needs.
modprobe -a ib_iser iscsi_tcp sd_mod ext4
mkdir -p /run/lock/iscsi /scratch/disk
mount -t tmpfs tmpfs /etc/iscsi # the host's own records and settings stay out of it
echo InitiatorName=iqn.2026-12.test.linux:client >/etc/iscsi/initiatorname.iscsi
echo 'iscsid.startup = /bin/true' >/etc/iscsi/iscsid.conf
iscsid >/dev/null 2>&1
