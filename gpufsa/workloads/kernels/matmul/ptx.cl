{# NVIDIA's instructions for tensor cores and for what feeds them. Local memory is `tiles`, of chunks of 16 bytes,
   and its address is `base`. A fragment of a is a uint4, one of b two words, and one of sums a vector of four. #}

{# Shares the chunks of a tile out among the work-items. The body has `line` and `chunk`. #}
{% macro each_chunk(lines, chunks, along_depth=true) %}
#pragma unroll
for (int piece = 0; piece < {{ (lines * chunks / kernel.threads) | round(0, "ceil") | int }}; ++piece) {
  {% if not along_depth %}
  const int line = (piece * THREADS + thread) % {{ lines }}, chunk = (piece * THREADS + thread) / {{ lines }};
  {% elif kernel.threads % chunks %}
  const int line = (piece * THREADS + thread) / {{ chunks }}, chunk = (piece * THREADS + thread) % {{ chunks }};
  {% else %}
  const int line = piece * (THREADS / {{ chunks }}) + thread / {{ chunks }}, chunk = thread % {{ chunks }};
  {% endif %}
  {% if lines * chunks % kernel.threads %}
  if (line >= {{ lines }} || chunk >= {{ chunks }}) break;
  {% endif %}
  {{ caller() }}
}
{% endmacro %}

{# A chunk's place in a tile that lies in panels, each so many chunks of all lines. A line's chunks are
   permuted, so that the same chunk of eight lines covers all banks. #}
{% macro swizzled(line, chunk, lines, panel) -%}
({{ chunk }}) / {{ panel }} * {{ lines * panel }} + ({{ line }}) * {{ panel }} + (({{ chunk }}) % {{ panel }} ^ ({{ line }}) / {{ [8 // panel, 1] | max }} % {{ [panel, 8] | min }})
{%- endmacro %}

{# Sends a `Chunk` to a place in local memory. #}
{% macro put(chunk, place) %}
{% if chunk is callable %}
{{ assign("tiles[%s]" % place, chunk) }}
{% else %}
{{ assign("const int offset", chunk.offset) }}
{{ assign("const int wanted", chunk.guard) }}
{% if chunk.filler is none %}
asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
    :: "r"(base + ({{ place }}) * 16), "l"({{ buffer(chunk.tensor) }} + (wanted ? offset : 0)), "r"(wanted * 16) : "memory");
{% else %}
if (wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(base + ({{ place }}) * 16), "l"({{ buffer(chunk.tensor) }} + offset) : "memory");
} else {
  {{ assign("tiles[%s] = (uint4)({})" % place, chunk.filler) }}
}
{% endif %}
{% endif %}
{% endmacro %}

{# The copies since the last commit become a batch. A work-item can wait until all but its latest batches are done. #}
{% macro commit_copies() %}
asm volatile("cp.async.commit_group;" ::: "memory");
{% endmacro %}

{% macro await_copies(but) %}
asm volatile("cp.async.wait_group {{ but }};" ::: "memory");
{% endmacro %}

{% macro load_matrices(into, address, transposed=false) %}
{
uint x, y, z, w;
asm volatile("ldmatrix.sync.aligned.m8n8.x4{{ '.trans' if transposed }}.shared.b16 {{ "{%0, %1, %2, %3}" }}, [%4];"
: "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "r"({{ address }}) : "memory");
{{ into }} = (uint4)(x, y, z, w);
}
{% endmacro %}

{% macro multiply(sums, a, b0, b1) %}
{% set T, r, form = {
  "F16": ("float", "f", "m16n8k16.row.col.f32.f16.f16.f32"),
  "F32": ("float", "f", "m16n8k8.row.col.f32.tf32.tf32.f32"),
  "S8": ("int", "r", "m16n8k32.row.col.s32.s8.s8.s32"),
}[kernel.dtype.name] %}
{
{{ T }} x = {{ sums }}.x, y = {{ sums }}.y, z = {{ sums }}.z, w = {{ sums }}.w;
asm volatile("mma.sync.aligned.{{ form }} {{ "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}" }};"
: "+{{ r }}"(x), "+{{ r }}"(y), "+{{ r }}"(z), "+{{ r }}"(w)
: "r"({{ a }}.x), "r"({{ a }}.y), "r"({{ a }}.z), "r"({{ a }}.w), "r"({{ b0 }}), "r"({{ b1 }}));
{{ sums }} = ({{ T }}4)(x, y, z, w);
}
{% endmacro %}

{# Waits until other work-groups have counted up to `wanted`, and then sees what they wrote before. Until they
   get `near`, it looks seldom. After minutes the launch fails, rather than hang the GPU. #}
{% macro await_count(counter, wanted, near) %}
for (uint polls = 0; *{{ counter }} < {{ near }}; ++polls) {
  asm volatile("nanosleep.u32 200;");
  if (polls == 1 << 28) asm volatile("trap;");
}
for (uint polls = 0, seen;; ++polls) {
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"({{ counter }}) : "memory");
  if (seen >= {{ wanted }}) break;
  if (polls == 1 << 28) asm volatile("trap;");
}
{% endmacro %}

{# Orders this work-group's accesses to global memory with those of all others. #}
{% macro fence() %}
asm volatile("fence.acq_rel.gpu;" ::: "memory");
{% endmacro %}
