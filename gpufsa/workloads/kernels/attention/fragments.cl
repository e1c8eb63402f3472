{# What the templates of a FragmentAttention share. A work-item has two queries, g and g + 8 of its warp's sixteen.
   Its parts of their scores and sums are the float4s score0, score1... and sum0, sum1...
   `place` is a macro that gives the place of `chunk` of `line` within a tile. #}
{% import "ptx.cl" as ptx with context %}

{% macro fetch(tile, into, place, first, extent) %}
{% call ptx.each_chunk(tile.lines, tile.chunks) %}
const int at = min({{ first }} + line, {{ extent }} - 1);
{{ ptx.put(tile.chunk, into ~ " + " ~ place(tile)) }}
{% endcall %}
{% endmacro %}

{# Moves `step` on to the next tile that is not all masked, and starts that on its way to `filling`. #}
{% macro fetch_step(place) %}
{% if kernel.visible is not none %}
for (; step < STEPS; ++step) {
  {{ assign("if ({}) break", kernel.visible) }}
}
{% endif %}
if (step < STEPS) {
  {{ fetch(kernel.keys, "filling", place, "step * BN", "K") }}
  {{ fetch(kernel.values, "filling + BN * KEY_PITCH", place, "step * BN", "K") }}
}
{{ ptx.commit_copies() }}
{% endmacro %}

{% macro start(place) %}
const int warp = thread / 32, member = thread % 32, g = member / 4, t = member % 4;
const int block = group % BLOCKS, batch = group / BLOCKS;
const uint base = (uint)tiles;
int step = 0, filling = BM * KEY_PITCH;
{{ fetch(kernel.queries, "0", place, "block * BM", "M") }}
{{ fetch_step(place) }}
float2 top = -INFINITY, weight = 0.0f;
{% for n in kernel.sums %}
float4 sum{{ n }} = 0.0f;
{% endfor %}
{% endmacro %}

{# The loop over the tiles. In its body, the keys from `first` on are at the place `keys`, and so with `values`. #}
{% macro each_tile(place, fence="") %}
#pragma unroll 1
while (step < STEPS) {
  const int first = step++ * BN, keys = filling, values = keys + BN * KEY_PITCH;
  {{ ptx.await_copies(0) }}
  {{ fence }}
  barrier(CLK_LOCAL_MEM_FENCE);
  {% if not kernel.has_one_step %}
  filling = 2 * BM * KEY_PITCH + STAGE - filling;
  {{ fetch_step(place) }}
  {% endif %}
  {{ caller() }}
}
{{ ptx.await_copies(0) }}
{% endmacro %}

{% macro across_quad(x, combined) %}
{% for distance in (1, 2) %}
{
  const float2 other = {{ helper("exchanged", "float", 2) }}({{ x }}, {{ distance }});
  {{ x }} = {{ combined.format(x) }};
}
{% endfor %}
{% endmacro %}

{% macro each_score(score) %}
{% for j in kernel.scores %}
{% for i in range(4) %}
{
  const int m = min(block * BM + warp * 16 + g + {{ i // 2 * 8 }}, M - 1), k = first + t * 2 + {{ j * 8 + i % 2 }};
  const float dot = score{{ j }}.s{{ i }};
  {{ assign("score%d.s%d" % (j, i), score) }}
}
{% endfor %}
{% endfor %}
{% endmacro %}

{# Makes weights of a tile's products, and fades the sums so far to match. #}
{% macro softmax() %}
{% if kernel.has_partial_tile and not kernel.has_one_step %}
if (first + BN <= K) {
  {{ each_score(kernel.inner_score) }}
} else {
  {{ each_score(kernel.score) }}
}
{% else %}
{{ each_score(kernel.score) }}
{% endif %}
float2 highest = top;
{% for j in kernel.scores %}
highest = fmax(highest, fmax(score{{ j }}.even, score{{ j }}.odd));
{% endfor %}
{{ across_quad("highest", "fmax({}, other)") }}
// While all is masked there is nothing to shift by.
const float2 shift = highest == -INFINITY ? (float2)(0.0f) : highest;
const float2 fade = {{ helper("rough_exp", 2, "ptx") }}(top - shift);
top = highest;
weight *= fade;
{% for j in kernel.scores %}
score{{ j }} = {{ helper("rough_exp", 4, "ptx") }}(score{{ j }} - shift.xxyy);
weight += score{{ j }}.even + score{{ j }}.odd;
{% endfor %}
{% for n in kernel.sums %}
sum{{ n }} *= fade.xxyy;
{% endfor %}
{% endmacro %}

{% macro finish() %}
{{ across_quad("weight", "{} + other") }}
#pragma unroll
for (int i = 0; i < 2; ++i) {
  const int m = block * BM + warp * 16 + g + i * 8;
  const float divisor = i ? weight.y : weight.x, factor = 1.0f / divisor;
  if (m >= M) continue;
  {% for n in kernel.sums %}
  {
    const float2 total = {{ "!(divisor > 0.0f) ? (float2)(0.0f) : " if kernel.nan_is_zero }}(i ? sum{{ n }}.hi : sum{{ n }}.lo) * factor;
    {{ store(kernel.result(n)) }}
  }
  {% endfor %}
}
{% endmacro %}
