"""What commands and Prometheus are told, in the same shape by a cluster and by `hotseat up`."""
