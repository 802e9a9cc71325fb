"""`hotseat doctor` for a cluster, and `helm test`.

`installation` finds the settings to check against, `checks` reads what is there, and `probes` runs Pods.
"""
