"""`hotseat up`: the controllers on one machine, with subprocesses for Pods and memory for Leases.

`up` runs a `machine`, and a gateway with `routes`. The machine gives the controllers `gpus` as their
`GpuProvider` and `process_runtime` as their `Runtime`, and the arbiters a `platform`. Each `replica` runs one
of the `engines`, when the `start_queue` lets it, and writes to its `model_log`. `devices` reads the flags,
`state_dir` keeps the folders, and `doctor` checks the machine.
"""
