"""iSER (RFC 7145): the RDMA datamover of iSCSI."""
