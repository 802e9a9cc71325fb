"""Finds a machine's GPUs, and judges their health.

`watch` runs it all. `probe` runs nvidia-smi, and `formats` parses its output into the types of `reading`.
`verdicts` and `fabric` turn a reading into the types of `finding`, and `history` turns findings over time
into a fault. `xids` and `xid_listener` add NVML's events between probes. `devices` describes what was found,
and `metrics` and `measured` export to Prometheus.
"""
