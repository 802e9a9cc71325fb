"""How a GPU is kept from other workloads, and how an engine's Pod is given it.

A reservation Pod for each pooled GPU requests it from the device plug-in (`reservation`, kept by `pool`).
Engine Pods request none, and name theirs by UUID (`injection`). How to name it depends on how NVIDIA's
software is set up, so a probe Pod tries each way on each node (`probe`, run by `detection`).
"""
