"""The resources as typed models, and what follows from them alone.

Start with `model_deployment` and `shared_gpu`, whose types are built from `fields`, `conditions` and
`gpu_health`. `codegen` generates the CRDs from them. `manifests` reads them from a file's `documents`,
`pod_template` and `forbidden_fields` check a `podTemplate`, and `engine_flags` turns a model into a command
line. `protocol` decodes what an engine sends. `views/` has what people are shown.
"""
