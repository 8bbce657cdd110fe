"""From a partitioned graph to kernels, launches and memory."""
