{% set MR, NV, KC = tile.rows, tile.vectors, tile.depth %}
{% set NR, MC = NV * W, MR * tile.row_tiles %}
{% set M, N, K = operands.rows, operands.columns, operands.depth %}
{% set V = "float" ~ W %}
{% set batch = var("batch", operands.batches) %}
{% set panels = ceil_div(N, NR) %}
{% set one_pass = K is integer and K <= KC %}
if ((get_global_id(0) + 1) % {{ spacing }}) return;
const uint item = get_global_id(0) / {{ spacing }};
const int first_row = item % {{ kernel.size(row_blocks) }} * {{ MC }};
const int first_panel = item / {{ kernel.size(row_blocks) }} % {{ kernel.size(column_blocks) }} * {{ tile.column_tiles }};
const int batch = item / {{ kernel.size(row_blocks * column_blocks) }};
const int rows = min({{ MC }}, {{ kernel.size(M) }} - first_row);
const int row_tiles = (rows + {{ MR - 1 }}) / {{ MR }};
const int panels = min({{ tile.column_tiles }}, {{ kernel.size(panels) }} - first_panel);
{% set PITCH = ceil_div(KC, W) + (KC % 128 == 0) %}
// Rows of a, gathered through the load hook. The pitch keeps them in different cache sets.
{{ V }} packed_a[{{ MC }}][{{ PITCH }}];
{% if weights is none %}
{{ V }} packed_b[{{ KC }}][{{ NV }}];
{% endif %}
{{ V }} sums[{{ 1 if one_pass else tile.column_tiles * tile.row_tiles }}][{{ MR }}][{{ NV }}];

for (int first_k = 0; first_k < {{ kernel.size(K) }}; first_k += {{ KC }}) {
  const int depth = min({{ KC }}, {{ kernel.size(K) }} - first_k);
  for (int i = 0; i < row_tiles * {{ MR }}; ++i) {
    const int m = first_row + min(i, rows - 1);
    {% set AW = operands.run_length("a", "k", W) %}
    {% set run = AW if AW > 1 else taps %}
    for (int j = 0; j * {{ run }} < depth; ++j) {
      const int kv = first_k / {{ run }} + j;
      {% set k = var("kv", ceil_div(K, run)) * run + lane(AW) %}
      {% for u in range(run // AW) %}
      {{ kernel.set("((%s *)packed_a[i])[j * %d + %d]" % (ctype(F32, AW), run // AW, u), operands.a(batch, var("m", M), k + u), AW) }}
      {% endfor %}
    }
  }
  for (int p = 0; p < panels; ++p) {
    const int panel = first_panel + p;
    {% set n = var("nv", panels * NV) * W + lane(W) %}
    {% if weights is none %}
    for (int v = 0; v < {{ NV }}; ++v) {
      const int nv = panel * {{ NV }} + v;
      for (int j = 0; j < depth; ++j) {
        const int k = first_k + j;
        {{ kernel.set("packed_b[j][v]", operands.b(batch, n, var("k", K)), W) }}
      }
    }
    {% endif %}
    for (int t = 0; t < row_tiles; ++t) {
      {{ V }} (*sum)[{{ NV }}] = sums[{{ 0 if one_pass else "p * " ~ tile.row_tiles ~ " + t" }}];
      const float *a = (const float *)packed_a[t * {{ MR }}];
      {% for i in range(MR) %}
      {{ V }} {% for v in range(NV) %}c{{ i }}_{{ v }} = 0.0f{{ ";" if loop.last else ", " }}{% endfor %}

      {% endfor %}
      {% if not one_pass %}
      if (first_k) {
        {% for i in range(MR) %}
        {% for v in range(NV) %}c{{ i }}_{{ v }} = sum[{{ i }}][{{ v }}]; {% endfor %}

        {% endfor %}
      }
      {% endif %}
      {% if weights is not none %}
      const global {{ kernel.element(weights) }} *b = {{ kernel.buffer(weights) }}
          + ((long)(batch * {{ panels }} + panel) * {{ K }} + first_k) * {{ NR }};
      {% endif %}
      #pragma unroll 2
      for (long j = 0; j < depth; ++j) {
        {% for v in range(NV) %}
        {% if weights is none %}
        const {{ V }} b{{ v }} = packed_b[j][{{ v }}];
        {% else %}
        const {{ V }} b{{ v }} = {{ kernel.vector_at(weights, "b + j * " ~ NR ~ " + " ~ v * W, W) }};
        {% endif %}
        {% endfor %}
        {% for i in range(MR) %}
        const {{ V }} a{{ i }} = a[j + {{ i * PITCH * W }}];
        {% for v in range(NV) %}c{{ i }}_{{ v }} += a{{ i }} * b{{ v }}; {% endfor %}

        {% endfor %}
      }
      {% for i in range(MR) %}
      {% for v in range(NV) %}sum[{{ i }}][{{ v }}] = c{{ i }}_{{ v }}; {% endfor %}

      {% endfor %}
      if (first_k + {{ KC }} < {{ kernel.size(K) }}) continue;
      #pragma unroll 1
      for (int i = 0; i < min({{ MR }}, rows - t * {{ MR }}); ++i) {
        const int m = first_row + t * {{ MR }} + i;
        #pragma unroll 1
        for (int v = 0; v < {{ NV }}; ++v) {
          const int nv = panel * {{ NV }} + v;
          const {{ V }} total = sum[i][v];
          {{ operands.store(kernel, batch, var("m", M), n, "total") }}
        }
      }
    }
  }
}
