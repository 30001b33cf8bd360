# LIO serves /scratch/lio.img (16 MiB) as LUN 0 of two targets, which have no portals yet.
# ...:open takes anyone; ...:guarded takes one initiator, with mutual CHAP.
mkdir -p /etc/target/{pr,alua}
modprobe -a configfs target_core_mod target_core_file iscsi_target_mod ib_isert
mountpoint -q /sys/kernel/config || mount -t configfs configfs /sys/kernel/config
cd /sys/kernel/config/target
disk=$PWD/core/fileio_0/disk
open=$PWD/iscsi/iqn.2026-12.test.linux:open/tpgt_1
guarded=$PWD/iscsi/iqn.2026-12.test.linux:guarded/tpgt_1
acl=$guarded/acls/iqn.2026-12.test:welcome

truncate -s 16M /scratch/lio.img
mkdir -p "$disk" iscsi
echo fd_dev_name=/scratch/lio.img,fd_dev_size=16777216,fd_buffered_io=1 >"$disk/control"
echo 1 >"$disk/enable"
for group in "$open" "$guarded"; do
    mkdir -p "$group/lun/lun_0"
    ln -s "$disk" "$group/lun/lun_0/disk"
done

for setting in authentication=0 generate_node_acls=1 cache_dynamic_acls=1 demo_mode_write_protect=0; do
    echo "${setting#*=}" >"$open/attrib/${setting%=*}"
done
mkdir -p "$acl/lun_0"
ln -s "$guarded/lun/lun_0" "$acl/lun_0/disk"
for setting in userid=alice password=alices-secret-1 userid_mutual=lio password_mutual=the-secret-of-lio; do
    printf %s "${setting#*=}" >"$acl/auth/${setting%=*}"
done
echo 1 | tee "$open/enable" "$guarded/enable"
