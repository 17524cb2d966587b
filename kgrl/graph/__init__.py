"""The CSR graph store, and the numba kernels that sample from it and compute its statistics."""
