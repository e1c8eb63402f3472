{# The work-items are SLICES by LANES. A slice takes TURNS keys of each step, and keeps a softmax of its own. #}
{% import "few_queries.cl" as few with context %}
{% set exp = helper("rough_exp", 1, "ptx") %}
{% macro each(name, count) %}
#pragma unroll
for (int {{ name }} = 0; {{ name }} < {{ count }}; ++{{ name }}) {
  {{ caller() }}
}
{% endmacro %}
{% macro across(first, end, x, width, combined="{} + other") %}
#pragma unroll
for (int distance = {{ first }}; distance < {{ end }}; distance *= 2) {
  const float{{ lanes(width) }} other = {{ helper("exchanged", "float", width) }}({{ x }}, distance);
  {{ x }} = {{ combined.format(x) }};
}
{% endmacro %}
{# While all is masked there is nothing to shift by. #}
{% macro shift(top) %}({{ top }} == -INFINITY ? 0.0f : {{ top }}){% endmacro %}

{{ few.own_run() }}
const int slice = thread / LANES, lane = thread % LANES;
const int d = min(lane, DEPTH - 1), nv = min(lane, WIDTH - 1);
float8 queries[BM], sums[BM];
float tops[BM], weights[BM];
{% call each("i", "BM") %}
{{ assign("queries[i]", kernel.query, 8) }}
sums[i] = 0.0f, tops[i] = -INFINITY, weights[i] = 0.0f;
{% endcall %}

#pragma unroll 1
for (int first = start + slice; first - slice < end; first += BN) {
  float8 keys[TURNS], values[TURNS];
  {% call each("turn", "TURNS") %}
  // Keys past the end weigh nothing. Reading the last again lets all the loads be under way at once.
  const int k = min(first + turn * SLICES, end - 1);
  {{ assign("keys[turn]", kernel.key, 8) }}
  {{ assign("values[turn]", kernel.value, 8) }}
  {% endcall %}
  {% call each("i", "BM") %}
  float scores[TURNS], highest = tops[i];
  {% call each("turn", "TURNS") %}
  const int k = min(first + turn * SLICES, end - 1);
  float dot = lane >= DEPTH ? 0.0f : {% for j in range(8) %}{{ " + " if j }}queries[i].s{{ j }} * keys[turn].s{{ j }}{% endfor %};
  {{ across(1, "LANES", "dot", 1) }}
  {{ assign("const float score", kernel.own_score) }}
  scores[turn] = first + turn * SLICES < end ? score : -INFINITY;
  highest = fmax(highest, scores[turn]);
  {% endcall %}
  const float fade = {{ exp }}(tops[i] - {{ shift("highest") }});
  tops[i] = highest, weights[i] *= fade, sums[i] *= fade;
  {% call each("turn", "TURNS") %}
  const float share = {{ exp }}(scores[turn] - {{ shift("highest") }});
  weights[i] += share, sums[i] += share * values[turn];
  {% endcall %}
  {% endcall %}
}

{% call each("i", "BM") %}
float highest = tops[i];
{{ across("LANES", 32, "highest", 1, "fmax({}, other)") }}
const float fade = {{ exp }}(tops[i] - {{ shift("highest") }});
weights[i] *= fade, sums[i] *= fade;
{{ across("LANES", 32, "weights[i]", 1) }}
{{ across("LANES", 32, "sums[i]", 8) }}
if (thread % 32 < WIDTH) parts[thread / 32][i][nv] = sums[i];
if (thread % 32 == 0) scales[thread / 32][i] = (float2)(highest, weights[i]);
{% endcall %}
barrier(CLK_LOCAL_MEM_FENCE);
for (int place = thread; place < members * WIDTH; place += THREADS) {
  const int i = place / WIDTH, nv = place % WIDTH;
  float8 total = 0.0f;
  float2 scale = (float2)(-INFINITY, 0.0f);
  {% call each("warp", "WARPS") %}
  scale.x = fmax(scale.x, scales[warp][i].x);
  {% endcall %}
  {% call each("warp", "WARPS") %}
  const float fade = {{ exp }}(scales[warp][i].x - {{ shift("scale.x") }});
  total += parts[warp][i][nv] * fade, scale.y += scales[warp][i].y * fade;
  {% endcall %}
  {{ few.hand_on() }}
}
