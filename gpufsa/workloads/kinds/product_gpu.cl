{% set BM, BN, BK, TM, TN, T = tile.rows, tile.columns, tile.depth, tile.item_rows, tile.item_columns, tile.threads %}
{% set M, N, K = operands.rows, operands.columns, operands.depth %}
{% set batch = var("batch", operands.batches) %}
{% set steps = ceil_div(K, BK) %}
{% set sides = [("a", "m", BM, M, row_blocks), ("b", "n", BN, N, column_blocks)] %}

{# An operand is fetched in vectors along whichever of its axes is contiguous. #}
{% macro pieces(name, axis, size) %}
{% set across = (name == "b" and weights is not none) or operands.runs_along(name, axis) %}
{% set width = 4 if across else operands.run_length(name, "k", 4) %}
{% set count, per_line = size * BK // width, (size if across else BK) // width %}
#pragma unroll
for (int piece = 0; piece < {{ ceil_div(count, T) }}; ++piece) {
  const int place = piece * {{ T }} + thread;
  {% if count % T %}
  if (place >= {{ count }}) break;
  {% endif %}
  const int line = place / {{ per_line }}, within = place % {{ per_line }};
  {{ caller(across, width, per_line) }}
}
{% endmacro %}

{% macro fetch() %}
{% for name, axis, size, extent, blocks in sides %}
{% call(across, width, per_line) pieces(name, axis, size) %}
{% if across %}
{% set i = var(axis ~ "_block", blocks) * size + var("within", per_line) * 4 + lane(4) %}
{% set k = var("step", steps) * BK + var("line", BK) %}
{% else %}
const int {{ axis }} = min({{ axis }}_block * {{ size }} + line, {{ kernel.size(extent - 1) }});
{% set i, k = var(axis, extent), var("step", steps) * BK + var("within", per_line) * width + lane(width) %}
{% endif %}
{% set value = weights[batch, k, i] if name == "b" and weights is not none else (operands | attr(name))(batch, i, k) %}
{{ kernel.set("next_" ~ name ~ "[piece]", value, width) }}
{% endcall %}
{% endfor %}
{% endmacro %}

{% macro put(side) %}
{% for name, axis, size, extent, blocks in sides %}
{% call(across, width, per_line) pieces(name, axis, size) %}
{% if across %}
tile_{{ name }}[{{ side }}][line][within] = next_{{ name }}[piece];
{% else %}
{% for i in range(width) %}
((local float *)tile_{{ name }}[{{ side }}][within * {{ width }} + {{ i }}])[line] = next_{{ name }}[piece]{{ ".s" ~ i if width > 1 }};
{% endfor %}
{% endif %}
{% endcall %}
{% endfor %}
{% endmacro %}

const int thread = get_local_id(0);
const uint block = get_group_id(0);
const int n_block = block % {{ kernel.size(column_blocks) }};
const int m_block = block / {{ kernel.size(column_blocks) }} % {{ kernel.size(row_blocks) }};
const int batch = block / {{ kernel.size(row_blocks * column_blocks) }};
{% set X, Y = BN // TN, BM // TM %}
{% set PX = [X, 8] | min %}
// Neighbouring work-items form patches {{ PX }} wide, which read few distinct words of each tile.
const int x = thread % {{ PX }} + thread / {{ PX * Y }} * {{ PX }}, y = thread / {{ PX }} % {{ Y }};
{% for name, axis, size, extent, blocks in sides %}
{% set across = (name == "b" and weights is not none) or operands.runs_along(name, axis) %}
{% set width = 4 if across else operands.run_length(name, "k", 4) %}
local float4 tile_{{ name }}[2][{{ BK }}][{{ size // 4 + (not across) }}];
{{ ctype(F32, width) }} next_{{ name }}[{{ ceil_div(size * BK // width, T) }}];
{% endfor %}
float4 sums[{{ TM }}][{{ TN // 4 }}] = {{ "{{0.0f}}" }};

{
  const int step = 0;
  {{ fetch() }}
  {{ put(0) }}
}
barrier(CLK_LOCAL_MEM_FENCE);
// The next tiles travel from memory while these are multiplied, so one barrier a step is enough.
#pragma unroll 1
for (int step = 1; step <= {{ kernel.size(steps) }}; ++step) {
  const int side = step & 1;
  if (step < {{ kernel.size(steps) }}) {
    {{ fetch() }}
  }
  #pragma unroll
  for (int k = 0; k < {{ BK }}; ++k) {
    {% for j in range(TN // 4) %}
    const float4 b{{ j }} = tile_b[side ^ 1][k][x + {{ j * X }}];
    {% endfor %}
    {% for i in range(TM // 4) %}
    const float4 a{{ i }} = tile_a[side ^ 1][k][y + {{ i * Y }}];
    {% endfor %}
    {% for i in range(TM) %}
    {% for j in range(TN // 4) %}
    sums[{{ i }}][{{ j }}] += a{{ i // 4 }}.s{{ i % 4 }} * b{{ j }};
    {% endfor %}
    {% endfor %}
  }
  if (step < {{ kernel.size(steps) }}) {
    {{ put("side") }}
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

#pragma unroll
for (int i = 0; i < {{ TM }}; ++i) {
  const int m = m_block * {{ BM }} + (i / 4 * {{ Y }} + y) * 4 + i % 4;
  if (m >= {{ kernel.size(M) }}) continue;
  #pragma unroll
  for (int j = 0; j < {{ TN // 4 }}; ++j) {
    const int nv = n_block * {{ BN // 4 }} + j * {{ X }} + x;
    const float4 total = sums[i][j];
    {{ operands.store(kernel, batch, var("m", M), var("nv", column_blocks * BN // 4) * 4 + lane(4), "total") }}
  }
}
