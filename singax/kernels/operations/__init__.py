"""One module for each operation of `Kernels`: its reference form and its faster candidates."""
