"""How a GPU is kept from other workloads, and how an engine's Pod is given it.

A Pod for each pooled GPU requests it from the device plug-in (`reservation`, kept by `reserver`). Engine Pods
request none, and name theirs by UUID (`injection`). How to name it depends on how NVIDIA's software is set
up, so a `probe` Pod tries each way on each node (run by `detection`, and remembered in `injections`).
`nodes` reads a Node, `node_faults` says what is wrong with one, and `provider` serves the controllers. `hold`
keeps the pool while its selector matches no node.
"""
