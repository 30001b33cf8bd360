# Linux's NFS client. Loading its modules now keeps their notices out of a test's log.
modprobe -a nfsv3 nfsv4 rpcrdma
