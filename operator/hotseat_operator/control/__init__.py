"""The controllers, which a cluster and `hotseat up` share. Each of those supplies a `Runtime`.

Read `runtime` for what the controllers ask of it, and `controllers` for how they are put together.
`triggers` turns each change into work on a `queue`. `model_controller` reconciles a model, through `scaling/`
and `replicas/`. `gpu_controller` reconciles a GPU, and `rebalancer` moves a replica off one that is crowded.
`reclaimer` takes host memory back from pools for KV. They find the models in `admission`, and the GPUs in
`gpu_pool`.
"""
