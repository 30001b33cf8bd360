# Linux's NFS server: RDMA on port 20049, TCP on 2049, MOUNT on 20048 and in rpcbind.
# /scratch/export takes any source port; /scratch/secure only reserved ones.
modprobe -a nfsd rpcrdma
mkdir -p /var/lib/nfs/{v4recovery,rpc_pipefs,sm,sm.bak} /run/rpcbind
touch /var/lib/nfs/{etab,rmtab}
# Version 4 walks down from the root, and the guest's own, an overlay, cannot be exported.
printf '[exports]\nrootdir = /run/nfs-root\n' > /etc/nfs.conf
mkdir -p /run/nfs-root
mount -t tmpfs tmpfs /run/nfs-root
for export in /scratch/{export,secure}; do
    mkdir -p $export /run/nfs-root$export
    mount --bind $export /run/nfs-root$export
done
mount -t nfsd nfsd /proc/fs/nfsd
# nfsdcld records who may reclaim, so a grace period ends as soon as they all have.
mount -t rpc_pipefs rpc_pipefs /var/lib/nfs/rpc_pipefs
nfsdcld --pipefsdir /var/lib/nfs/rpc_pipefs >/dev/null 2>&1
rpcbind -w >/dev/null 2>&1
exportfs -o rw,insecure,no_root_squash,no_subtree_check,fsid=1 '*:/scratch/export'
exportfs -o rw,secure,no_root_squash,no_subtree_check,fsid=2 '*:/scratch/secure'
rpc.mountd --port 20048 >/dev/null 2>&1
rpc.nfsd --grace-time 10 --rdma=20049 4
