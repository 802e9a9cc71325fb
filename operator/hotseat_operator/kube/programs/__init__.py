"""The programs that run in a cluster, or talk to one."""
