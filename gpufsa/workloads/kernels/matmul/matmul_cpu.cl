{# A work-item computes ROW_TILES by COLUMN_TILES register tiles, each of MR rows and NV vectors, in
   passes over KC of the depth. The NR columns of a tile are a panel.
   A last tile with few rows may have only SHORT. #}
{% import "cpu_tiles.cl" as tiles with context %}
{% set V, weights = "float" ~ kernel.width, kernel.weights %}
{% set packed_element = "a[j + {i} * %d]" % (kernel.pitch * kernel.width) %}

{% macro copy_row(interior) %}
for (int j = 0; j * RUN < depth; ++j) {
  const int kv = first_k / RUN + j;
  {% for a in kernel.a_run(interior) %}
  {{ assign("((float%s *)packed_a[i])[j * %d + %d]" % (lanes(kernel.a_width), loop.length, loop.index0), a, kernel.a_width) }}
  {% endfor %}
}
{% endmacro %}

{# Rows of a, gathered through the load hook. #}
{% macro pack_a(first, count) %}
for (int i = 0; i < {{ count }}; ++i) {
  const int m = first_row + min({{ first }} + i, rows - 1);
  {% if kernel.interior is none %}
  {{ copy_row(false) }}
  {% else %}
  {{ assign("const int interior", kernel.interior) }}
  if (interior) {
    {{ copy_row(true) }}
  } else {
    {{ copy_row(false) }}
  }
  {% endif %}
}
{% endmacro %}

{# Adds a * b to a tile's sums. This is the slowest part to compile, and most of a model's matmuls have
   it in common. `a` is the type of a parameter, and `read` gives row i at depth j from it. #}
{% macro tile_function(a, read, rows) %}
{% set fetches = weights is not none and not schedule.rows_outermost %}
{% set b = "%s (*b)[%d]" % (V, schedule.vectors) if weights is none else "const global %s *b" % element(weights) %}
{% set vector = "b[j][{v}]" if weights is none
    else vector_at(weights, "b + j * %d + {v} * %d" % (kernel.panel, kernel.width), kernel.width) %}
{% set body %}
{{ tiles.each(V ~ " {c} = 0.0f", rows) }}
if (first_k) {
  {{ tiles.each("{c} = sum[{i}][{v}]", rows) }}
}
{{ tiles.multiply("depth", read, vector, "next + j * share" if fetches else none, rows) }}
{{ tiles.each("sum[{i}][{v}] = {c}", rows) }}
{% endset %}
{% set parameters = ["%s (*sum)[%d]" % (V, schedule.vectors), a ~ "a", b, "int first_k", "int depth"] %}
{{ shared_function(parameters + ["size_t next", "long share"] * fetches, body) -}}
{% endmacro %}

{% macro call_tile(a, read, arguments) %}
{% if kernel.short_rows %}
if (rows - t * MR <= SHORT) {
  {{ tile_function(a, read, kernel.short_rows) }}({{ arguments }});
} else {
  {{ tile_function(a, read, schedule.rows) }}({{ arguments }});
}
{% else %}
{{ tile_function(a, read, schedule.rows) }}({{ arguments }});
{% endif %}
{% endmacro %}

{% macro register_tile(a, read) %}
{{ V }} (*sum)[NV] = sums[{{ "0" if kernel.one_pass else "p * ROW_TILES + t" }}];
{% if weights is none %}
{{ call_tile(a, read, "sum, a, packed_b, first_k, depth") }}
{% else %}
const global {{ element(weights) }} *b = {{ buffer(weights) }} + ((long)(batch * PANELS + panel) * K + first_k) * NR;
{% if schedule.rows_outermost %}
{{ call_tile(a, read, "sum, a, b, first_k, depth") }}
{% else %}
// Each tile of rows fetches its share of the next panel from memory.
const size_t next = (size_t)(p + 1 < panels ? b + K * NR : b - (long)p * K * NR + KC * NR) + t * share * depth;
{{ call_tile(a, read, "sum, a, b, first_k, depth, next, share") }}
{% endif %}
{% endif %}
if (first_k + KC < K) continue;
#pragma unroll 1
for (int i = 0; i < min(MR, rows - t * MR); ++i) {
  const int m = first_row + t * MR + i;
  #pragma unroll {{ schedule.vectors if kernel.work.has_light_epilogue else 1 }}
  for (int v = 0; v < NV; ++v) {
    const int nv = panel * NV + v;
    const {{ V }} total = sum[i][v];
    {{ store(kernel.result) }}
  }
}
{% endmacro %}

const int first_row = group % ROW_BLOCKS * MC;
const int first_panel = group / ROW_BLOCKS % COLUMN_BLOCKS * COLUMN_TILES;
const int batch = group / (ROW_BLOCKS * COLUMN_BLOCKS);
const int rows = min(MC, M - first_row), row_tiles = (rows + MR - 1) / MR;
const int packed_rows = row_tiles * MR{{ " - ((rows - 1) % MR < SHORT ? MR - SHORT : 0)" if kernel.short_rows }};
const int panels = min(COLUMN_TILES, PANELS - first_panel);
{{ V }} packed_a[{{ "MR" if schedule.rows_outermost else "MC" }}][PITCH];
{{ V }} sums[{{ "1" if kernel.one_pass else "COLUMN_TILES * ROW_TILES" }}][MR][NV];
{% if weights is none %}
{{ V }} packed_b[KC][NV];
{% elif not schedule.rows_outermost %}
const long share = (NR * {{ weights.dtype.itemsize }} + row_tiles - 1) / row_tiles;
{% endif %}

for (int first_k = 0; first_k < K; first_k += KC) {
  const int depth = min(KC, K - first_k);
  {% if schedule.rows_outermost %}
  for (int t = 0; t < row_tiles; ++t) {
    {% if kernel.row_in_place %}
    {% set tensor, offset = kernel.row_in_place %}
    const global float *a[MR];
    #pragma unroll
    for (int i = 0; i < MR; ++i) {
      const int m = first_row + min(t * MR + i, rows - 1);
      {{ assign("a[i] = " ~ buffer(tensor) ~ " + ({})", offset) }}
    }
    {% else %}
    {{ pack_a("t * MR", "min(packed_rows - t * MR, MR)" if kernel.short_rows else "MR") }}
    const float *a = (const float *)packed_a;
    {% endif %}
    for (int p = 0; p < panels; ++p) {
      const int panel = first_panel + p;
      {% if kernel.row_in_place %}
      {{ register_tile("const global float *const *", "a[{i}][j]") }}
      {% else %}
      {{ register_tile("const float *", packed_element) }}
      {% endif %}
    }
  }
  {% else %}
  {{ pack_a("0", "packed_rows") }}
  for (int p = 0; p < panels; ++p) {
    const int panel = first_panel + p;
    {% if weights is none %}
    for (int v = 0; v < NV; ++v) {
      const int nv = panel * NV + v;
      {% set taps = kernel.b_run | length %}
      for (int j = 0; j < depth; j += {{ taps }}) {
        const int kv = (first_k + j) / {{ taps }};
        {% for b in kernel.b_run %}
        {{ assign("packed_b[j + %d][v]" % loop.index0, b, kernel.width) }}
        {% endfor %}
      }
    }
    {% endif %}
    for (int t = 0; t < row_tiles; ++t) {
      const float *a = (const float *)packed_a[t * MR];
      {{ register_tile("const float *", packed_element) }}
    }
  }
  {% endif %}
}
