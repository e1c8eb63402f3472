{# A work-item computes ROW_TILES by COLUMN_TILES register tiles, each of MR rows and two vectors, in
   passes over KC of the depth. The columns of a tile are a panel. A word holds STEP elements along
   the depth: two shorts, or for VNNI four bytes. #}
{% set V, packed, vnni = "int" ~ schedule.width, kernel.weights is not none, kernel.step == 4 %}
{% set A, B = ("uchar", V) if vnni else ("short", "char16") %}
{% set has_zeros, row_sums = kernel.b_zero is not none, kernel.work.row_sums %}

{# Adds a * b to a tile's sums. Most of a model's matmuls have this part in common, and it is compiled once. #}
{% macro tile_function() %}
{% set body %}
{% for i in range(schedule.rows) %}
{{ V }} c{{ i }}_0 = 0, c{{ i }}_1 = 0;
{% endfor %}
if (first_k) {
  {% for i in range(schedule.rows) %}
  c{{ i }}_0 = sum[{{ i }}][0]; c{{ i }}_1 = sum[{{ i }}][1];
  {% endfor %}
}
#pragma unroll 1
for (long j = 0; j < words;) {
  {% if vnni %}
  const {{ V }} left = b[2 * j], right = b[2 * j + 1];
  {% else %}
  {% for v in range(kernel.eights) %}
  const int8 b{{ v }} = as_int8(convert_short16({{ ("b[%d * j + %d]" % (kernel.eights, v)) if packed else "b[j][%d]" % v }}){{ " - zeros[%d]" % v if has_zeros }});
  {% endfor %}
  const {{ V }} {{ "left = b0, right = b1" if schedule.width == 8 else "left = (int16)(b0, b1), right = (int16)(b2, b3)" }};
  {% endif %}
  {% for i in range(schedule.rows) %}
  const {{ V }} a{{ i }} = a[j + {{ i * kernel.pitch * 4 }}];
  {% for side in ("left", "right") %}
  {% set c = "c%d_%d" % (i, loop.index0) %}
  {% if vnni %}
  {{ c }} = {{ helper("vnni", schedule.width) }}(a{{ i }}, {{ side }}, {{ c }});
  {% else %}
  {{ c }} += {{ helper("dot2", schedule.width) }}(a{{ i }}, {{ side }});
  {% endif %}
  {% endfor %}
  {% endfor %}
  {# Not in the loop's head, for the reason that cpu_tiles.cl gives. #}
  ++j;
}
{% for i in range(schedule.rows) %}
sum[{{ i }}][0] = c{{ i }}_0; sum[{{ i }}][1] = c{{ i }}_1;
{% endfor %}
{% endset %}
{% set b = "global const %s *b" % B if packed else "short16 (*b)[%d]" % kernel.eights %}
{% set parameters = [V ~ " (*sum)[2]", "const int *a", b, "int first_k", "int words"] %}
{{ shared_function(parameters + ["const short16 *zeros"] * has_zeros, body) -}}
{% endmacro %}

const int first_row = group % ROW_BLOCKS * MC;
const int first_panel = group / ROW_BLOCKS % COLUMN_BLOCKS * COLUMN_TILES;
const int batch = group / (ROW_BLOCKS * COLUMN_BLOCKS);
const int rows = min(MC, M - first_row), row_tiles = (rows + MR - 1) / MR;
const int panels = min(COLUMN_TILES, PANELS - first_panel);
// Rows of a. As shorts, they have lost their zero point.
union { {{ A }}{{ lanes(kernel.a_width) }} vectors[PITCH * {{ kernel.most_lanes // kernel.a_width }}]; int words[PITCH * 4]; int4 aligned; } packed_a[MC];
{% if row_sums %}
int row_sums[MC];
{% endif %}
{% if not packed %}
short16 packed_b[KC / 2][EIGHTS];
{% endif %}
{{ V }} sums[{{ "1" if kernel.one_pass else "COLUMN_TILES * ROW_TILES" }}][MR][2];

for (int first_k = 0; first_k < K; first_k += KC) {
  const int depth = min(KC, K - first_k), words = (depth + STEP - 1) / STEP;
  for (int i = 0; i < row_tiles * MR; ++i) {
    const int m = first_row + min(i, rows - 1);
    packed_a[i].words[words - 1] = 0;
    {% if row_sums %}
    int{{ lanes(kernel.a_width) }} partial = 0;
    {% endif %}
    for (int j = 0; j * RUN < depth; ++j) {
      const int kv = first_k / RUN + j;
      {% for a in kernel.a_run %}
      {{ assign("const int%s a%d" % (lanes(kernel.a_width), loop.index0), a, kernel.a_width) }}
      packed_a[i].vectors[j * {{ loop.length }} + {{ loop.index0 }}] = convert_{{ A }}{{ lanes(kernel.a_width) }}(a{{ loop.index0 }});
      {% if row_sums %}
      partial += a{{ loop.index0 }};
      {% endif %}
      {% endfor %}
    }
    {% if row_sums %}
    row_sums[i] = first_k ? row_sums[i] : 0;
    for (int j = 0; j < {{ kernel.a_width }}; ++j) row_sums[i] += ((const int *)&partial)[j];
    {% endif %}
  }
  for (int p = 0; p < panels; ++p) {
    const int panel = first_panel + p;
    {% if packed %}
    global const {{ B }} *b = (global const {{ B }} *)({{ buffer(kernel.weights) }}
        + ((long)(batch * PANELS + panel) * ((K + STEP - 1) / STEP * STEP) + first_k) * EIGHTS * 8);
    {% else %}
    for (int v = 0; v < EIGHTS; ++v) {
      const int nv = panel * EIGHTS + v;
      for (int j = 0; j < words; ++j) {
        const int pair = first_k / 2 + j;
        {{ assign("packed_b[j][v].even = convert_short8({})", kernel.b(0), 8) }}
        {{ assign("packed_b[j][v].odd = convert_short8({})", kernel.b(1), 8) }}
      }
    }
    {% endif %}
    {% if has_zeros %}
    short16 zeros[EIGHTS];
    for (int v = 0; v < EIGHTS; ++v) {
      const int nv = panel * EIGHTS + v;
      {{ assign("zeros[v].even = convert_short8({})", kernel.b_zero, 8) }}
      zeros[v].odd = zeros[v].even;
    }
    {% endif %}
    for (int t = 0; t < row_tiles; ++t) {
      {{ V }} (*sum)[2] = sums[{{ "0" if kernel.one_pass else "p * ROW_TILES + t" }}];
      {{ tile_function() }}(sum, (const int *)(packed_a + t * MR), {{ "b" if packed else "packed_b" }}, first_k, words{{ ", zeros" if has_zeros }});
      if (first_k + KC < K) continue;
      #pragma unroll 1
      for (int i = 0; i < min(MR, rows - t * MR); ++i) {
        const int m = first_row + t * MR + i{{ ", row_sum = row_sums[t * MR + i]" if row_sums }};
        #pragma unroll 1
        for (int v = 0; v < 2; ++v) {
          const int nv = panel * 2 + v;
          const {{ V }} total = sum[i][v];
          {{ store(kernel.result) }}
        }
      }
    }
  }
}
