"""`hotseat doctor` for a cluster, and `helm test`: `checks` reads what is there, and `probes` runs Pods."""
