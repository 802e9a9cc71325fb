"""Stand-ins for a GPU node's software: nvidia-smi, the device plug-in and the container runtime."""
