"""Every operation in plain torch. The other kernels are checked against these, and fall back to them."""
