"""The process that clients and the arbiter talk to. It owns no tensors and never touches CUDA."""
