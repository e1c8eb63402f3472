{# A work-item computes WINDOWS neighbours in one line of the result, for a RUN of the VECTORS that hold
   the C channels. A line has WIDTH outputs, and its last tile overlaps the one before. #}
{% set V, windows = kernel.vector, range(schedule.windows) %}
{% macro tile_of_windows() %}
const int first = min(tile * WINDOWS, WIDTH - WINDOWS);
{{ assign("const %s start" % V, kernel.identity, kernel.width) }}
{{ V }} {% for i in windows %}{{ ", " if i }}sum{{ i }} = start{% endfor %};
#pragma unroll 1
for (int row = 0; row < ROWS; ++row) {
  {% if kernel.row_is_inside is not none %}
  {{ assign("const int inside", kernel.row_is_inside) }}
  if (!inside) {
    {{ assign("{}", kernel.add_padding) }}
    continue;
  }
  {% endif %}
  {{ assign("{}", kernel.add_row) }}
}
{% if kernel.work.profile.unroll_lanes %}
{# Mesa would put an array in scratch memory. #}
{% for i in windows %}
{
  const int x = first + {{ i }};
  const {{ V }} total = sum{{ i }};
  {{ store(kernel.result) }}
}
{% endfor %}
{% else %}
const {{ V }} totals[WINDOWS] = { {% for i in windows %}{{ ", " if i }}sum{{ i }}{% endfor %} };
#pragma unroll 1
for (int i = 0; i < WINDOWS; ++i) {
  const int x = first + i;
  const {{ V }} total = totals[i];
  {{ store(kernel.result) }}
}
{% endif %}
{% endmacro %}

const uint item = group * THREADS + thread;
if (item < ITEMS) {
  const int run = item % RUNS, tile = item / RUNS % TILES, line = item / RUNS / TILES;
  for (int v = run * RUN; v < min(run * RUN + RUN, VECTORS); ++v) {
    const int channel = min(v * LANES, C - LANES);
    {% if kernel.may_fill_a_tile %}
    if (WIDTH >= WINDOWS) {
      {{ tile_of_windows() }}
    }
    {% endif %}
    {% if kernel.may_be_narrow %}
    #pragma unroll 1
    for (int x = 0; x < WIDTH && WIDTH < WINDOWS; ++x) {
      {{ store(kernel.one_output) }}
    }
    {% endif %}
  }
}
