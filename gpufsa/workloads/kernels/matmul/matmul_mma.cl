{# A work-group computes BM by BN results, and a warp WM by WN of them. With SLICES, so many warps
   share each part, and take a run of each tile's chunks. #}
{% import "ptx.cl" as ptx with context %}
{% import "staging.cl" as staging with context %}
{% set a, b = kernel.operands %}
{% set down, across = range(schedule.warp_rows // 16), range(schedule.warp_columns // 16) %}
{% set T = "float" if kernel.dtype.is_float else "int" %}

{# The operands of the instructions that span chunks 2c and 2c + 1. #}
{% macro fragments(c) %}
{% for i in down %}
uint4 a{{ c }}_{{ i }};
{{ ptx.load_matrices("a%d_%d" % (c, i), "stage + (a_start ^ %d * 32) + %d * 16 * CHUNKS * 16" % (c, i)) }}
{% endfor %}
{% for j in across %}
uint4 b{{ c }}_{{ j }};
{{ ptx.load_matrices("b%d_%d" % (c, j), "stage + (b_start ^ %d * 32) + (BM + %d * 16) * CHUNKS * 16" % (c, j)) }}
{% endfor %}
{% endmacro %}

{# Eight neighbours in a row, from the upper or lower half of the fragments for 32 columns. #}
{% macro joined(name, v, half) -%}
({{ T }}8)({% for j in (2 * v, 2 * v + 1) %}{{ name }}_{{ j }}_0.{{ half }}, {{ name }}_{{ j }}_1.{{ half }}{{ ", " if loop.first }}{% endfor %})
{%- endmacro %}

{{ staging.own_block() }}
{{ staging.fetch_first() }}
const int member = thread % 32, warp = thread / 32 % WARPS, slice = thread / 32 / WARPS % SLICES;
const int warp_row = warp / (BN / WN) * WM, warp_column = warp % (BN / WN) * WN, first_chunk = slice * (CHUNKS / SLICES);
{% set results = ("WM / 8", "warp_row + i * 8", "warp_column") %}
const uint a_start = ({{ ptx.swizzled("warp_row + member % 16", "first_chunk + member / 16", 0, kernel.panel) }}) * 16;
const uint b_start = ({{ ptx.swizzled("warp_column + member / 16 * 8 + member % 8", "first_chunk + member / 8 % 2", 0, kernel.panel) }}) * 16;
{% for i in down %}
{% for j in across %}
{{ T }}4 c{{ i }}_{{ j }}_0 = 0, c{{ i }}_{{ j }}_1 = 0;
{% endfor %}
{% endfor %}
{# The sums of an operand's bytes are its product with ones. #}
{% if kernel.row_sums or kernel.column_sums %}
const uint4 ones = 0x01010101;
{% endif %}
{% for i in down if kernel.row_sums %}
int4 rows{{ i }} = 0;
{% endfor %}
{% for j in across if kernel.column_sums %}
int4 columns_{{ j }}_0 = 0, columns_{{ j }}_1 = 0;
{% endfor %}

{% call staging.each_step() %}
{{ fragments(0) }}
{% for c in range(schedule.chunks // 2 // schedule.slices) %}
{% if not loop.last %}
{{ fragments(c + 1) }}
{% endif %}
{% for j in across %}
{% set right = "b%d_%d" % (c, j) %}
{{ "%s %s;" % (right, b.correction) if b.correction }}
{% if kernel.column_sums %}
{{ ptx.multiply("columns_%d_0" % j, "ones", right ~ ".x", right ~ ".y") }}
{{ ptx.multiply("columns_%d_1" % j, "ones", right ~ ".z", right ~ ".w") }}
{% endif %}
{% endfor %}
{% for i in down %}
{% set left = "a%d_%d" % (c, i) %}
{{ "%s %s;" % (left, a.correction) if a.correction }}
{{ ptx.multiply("rows%d" % i, left, "ones.x", "ones.x") if kernel.row_sums }}
{% for j in across %}
{% set right = "b%d_%d" % (c, j) %}
{{ ptx.multiply("c%d_%d_0" % (i, j), left, right ~ ".x", right ~ ".y") }}
{{ ptx.multiply("c%d_%d_1" % (i, j), left, right ~ ".z", right ~ ".w") }}
{% endfor %}
{% endfor %}
{{ staging.fetch_next() if loop.first }}
{% endfor %}
{% endcall %}

{% set vectors = range(schedule.warp_columns // 32) %}
{{ T }}8 totals[WM / 8][WN / 32] = {
  {% for i in down %}
  {% for half in ("lo", "hi") %}
  { {% for v in vectors %}{{ joined("c%d" % i, v, half) }}, {% endfor %} },
  {% endfor %}
  {% endfor %}
};
{% if kernel.row_sums %}
const int row_sums[WM / 8] = { {% for i in down %}rows{{ i }}.x, rows{{ i }}.z, {% endfor %} };
{% endif %}
{% if kernel.column_sums %}
const int8 column_sums[WN / 32] = { {% for v in vectors %}{{ joined("columns", v, "lo") }}, {% endfor %} };
{% endif %}
{% if schedule.slices > 1 %}
local {{ T }}4 *const parts = (local {{ T }}4 *)tiles + warp * (WM * WN / 4) + member;
barrier(CLK_LOCAL_MEM_FENCE);
if (slice) {
  {% call staging.each_result(*results) %}
  local {{ T }}4 *const part = parts + (slice - 1) * (BM * BN / 4) + (i * (WN / 32) + v) * 64;
  part[0] = totals[i][v].lo, part[32] = totals[i][v].hi;
  {% endcall %}
}
barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
if (!slice) {
  {% call staging.each_result(*results) %}
  {{ T }}8 total = totals[i][v];
  {% for other in range(schedule.slices - 1) %}
  {% set at = "%d * (BM * BN / 4) + (i * (WN / 32) + v) * 64" % other %}
  total += ({{ T }}8)(parts[{{ at }}], parts[{{ at }} + 32]);
  {% endfor %}
  {{ "const int row_sum = row_sums[i];" if kernel.row_sums }}
  {{ "const int8 column_sum = column_sums[v];" if kernel.column_sums }}
  {{ store(kernel.result) }}
  {% endcall %}
}
