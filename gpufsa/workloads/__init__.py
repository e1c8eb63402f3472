"""From primitives to launches: fusion, layouts, kernels, the memory plan and execution."""
