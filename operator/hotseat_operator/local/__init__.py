"""The one-machine adapter, `hotseat up`: subprocesses for Pods, and memory for Leases."""
