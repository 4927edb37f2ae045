"""Fast paths for convolutions, matrix products and memory on the CPU."""
