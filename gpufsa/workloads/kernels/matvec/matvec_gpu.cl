{# A work-group computes COLUMNS results of one row. Each four are shared by SLICES work-items, which
   take the steps in turn. Neighbouring work-items read neighbouring weights. #}
{% import "matvec.cl" as matvec with context %}
{% macro rounded(i) %}bytes{{ i // 4 }}.s{{ i % 4 }}{% endmacro %}
const int m = group % M, first = group / M * COLUMNS;
{% if kernel.by_column %}
const int slice = thread % SLICES, place = thread / SLICES;
{% else %}
const int slice = thread / (COLUMNS / 4), place = thread % (COLUMNS / 4);
{% endif %}
const int quad = min(first / 4 + place, QUADS - 1);

{% for statistic in kernel.statistics %}
{% set shares = statistic.name ~ "_shares" %}
float {{ statistic.name }} = 0.0f;
{
  {{ matvec.share_of(statistic) }}
  {% if kernel.by_sub_groups %}
  const float sum = sub_group_reduce_add(share);
  if (get_sub_group_local_id() == 0) {{ shares }}[get_sub_group_id()] = sum;
  {% elif kernel.exchanges %}
  float sum = share;
  #pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) sum += {{ helper("exchanged", "float", 1) }}(sum, distance);
  if (thread % 32 == 0) {{ shares }}[thread / 32] = sum;
  {% else %}
  {{ shares }}[thread] = share;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (thread < FAN) {
    float sum = share;
    for (int i = 1; i < THREADS / FAN; ++i) sum += {{ shares }}[i * FAN + thread];
    {{ shares }}[thread] = sum;
  }
  {% endif %}
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int i = 0; i < {{ "get_num_sub_groups()" if kernel.by_sub_groups else "THREADS / 32" if kernel.exchanges else "FAN" }}; ++i) {{ statistic.name }} += {{ shares }}[i];
}
{% endfor %}
{% if schedule.integer %}
for (int step = thread; step < STEPS; step += THREADS) {
  {{ matvec.round_step("bytes[{}][step]", "factors[step]") }}
}
barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}

{% for name in kernel.names %}
float4 {{ name }}_sum = 0.0f;
{% endfor %}
#pragma unroll {{ kernel.unroll }}
for (int turn = 0; turn < (STEPS + SLICES - 1) / SLICES; ++turn) {
  const int step = turn * SLICES + slice;
  {% if kernel.steps % kernel.slices %}
  if (step >= STEPS) break;
  {% endif %}
  {% for name in kernel.names if kernel.quantised and not kernel.loads_in_turn %}
  {{ matvec.load_step(name, kernel.n, 4) }}
  {% endfor %}
  {% if schedule.integer %}
  {% for h in range(kernel.step // 16) %}
  const int4 bytes{{ h }} = bytes[{{ h }}][step];
  {% endfor %}
  const float2 factor = factors[step];
  {% for name in kernel.names %}
  {{ matvec.load_step(name, kernel.n, 4) if kernel.loads_in_turn }}
  {{ matvec.integer_step(name ~ "_sum", name, 4, rounded, "factor") }}
  {% endfor %}
  {% elif kernel.quantised %}
  {% for name in kernel.names %}
  {{ matvec.load_scale(name, kernel.n, 4) if kernel.loads_in_turn }}
  float4 {{ name }}_dot = 0.0f;
  {% endfor %}
  {% for start in range(0, kernel.step, 8) %}
  {{ assign("const float8 x%d" % start, kernel.a(start, 8), 8) }}
  {% for name in kernel.names %}
  {{ matvec.load_words(name, kernel.n, 4, start, 8) if kernel.loads_in_turn }}
  {% for i in range(8) %}
  {{ name }}_dot += x{{ start }}.s{{ i }} * {{ matvec.centred(name, start + i, 4) }};
  {% endfor %}
  {% endfor %}
  {% endfor %}
  {% for name in kernel.names %}
  {{ name }}_sum += {{ name }}_dot * {{ name }}_scale;
  {% endfor %}
  {% else %}
  {{ assign("const float8 x", kernel.a(0, 8), 8) }}
  {% for name in kernel.names %}
  {% if kernel.by_column %}
  {% for j in range(4) %}
  {
    {{ assign("const float8 w", kernel.column(name, j), 8) }}
    {{ name }}_sum.s{{ j }} += {% for i in range(8) %}{{ " + " if i }}x.s{{ i }} * w.s{{ i }}{% endfor %};
  }
  {% endfor %}
  {% else %}
  {% for i in range(8) %}
  {{ assign("%s_sum += x.s%d * {}" % (name, i), kernel.row(name, i), 4) }}
  {% endfor %}
  {% endif %}
  {% endfor %}
  {% endif %}
}

{% set near, apart = kernel.slices_in_a_warp, kernel.apart %}
{% for name in kernel.names %}
{% if near > 1 %}
#pragma unroll
for (int distance = {{ apart }}; distance < {{ apart * near }}; distance *= 2) {
  {{ name }}_sum += {{ helper("exchanged", "float", 4) }}({{ name }}_sum, distance);
}
if (slice % {{ near }} == 0) {{ name }}_parts[slice / {{ near }}][place] = {{ name }}_sum;
{% else %}
{{ name }}_parts[slice][place] = {{ name }}_sum;
{% endif %}
{% endfor %}
barrier(CLK_LOCAL_MEM_FENCE);
{% if near == 1 and kernel.sizes.KEPT < kernel.slices %}
// Many slices are first added up into KEPT of them.
if (slice < KEPT) {
  {% for name in kernel.names %}
  for (int i = 1; i < SLICES / KEPT; ++i) {{ name }}_sum += {{ name }}_parts[i * KEPT + slice][place];
  {{ name }}_parts[slice][place] = {{ name }}_sum;
  {% endfor %}
}
barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
for (int column = thread; column < min(COLUMNS, N - first); column += THREADS) {
  {% for name in kernel.names %}
  float {{ name }} = 0.0f;
  for (int i = 0; i < KEPT; ++i) {{ name }} += ((local float *){{ name }}_parts[i])[column];
  {% endfor %}
  const int n = first + column;
  {{ store(kernel.result) }}
}
