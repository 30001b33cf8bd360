# Linux's NFS server: RDMA on port 20049, TCP on 2049, MOUNT on 20048 and in rpcbind.
# /scratch/export takes any source port; /scratch/secure only reserved ones.
modprobe -a nfsd rpcrdma
mkdir -p /scratch/{export,secure} /var/lib/nfs/{v4recovery,rpc_pipefs,sm,sm.bak} /run/rpcbind
touch /var/lib/nfs/{etab,rmtab}
mount -t nfsd nfsd /proc/fs/nfsd
rpcbind -w >/dev/null 2>&1
exportfs -o rw,insecure,no_root_squash,no_subtree_check,fsid=1 '*:/scratch/export'
exportfs -o rw,secure,no_root_squash,no_subtree_check,fsid=2 '*:/scratch/secure'
rpc.mountd --port 20048 >/dev/null 2>&1
rpc.nfsd --grace-time 10 --lease-time 10 --rdma=20049 4
