{% include "matmul_mma.cl" %}
