{% import "ptx.cl" as ptx with context %}
{% import "fragments.cl" as fragments with context %}
{% macro place(tile) %}line * {{ tile.chunks + 1 }} + chunk{% endmacro %}
{% set head = range(kernel.key_chunks // 2) %}
{{ fragments.start(place) }}
{{ ptx.await_copies(0) }}
barrier(CLK_LOCAL_MEM_FENCE);
{% for c in head %}
uint4 query{{ c }};
{{ ptx.load_matrices("query%d" % c, "base + ((warp * 16 + member %% 16) * KEY_PITCH + %d * 2 + member / 16) * 16" % c) }}
{% endfor %}

{% call fragments.each_tile(place) %}
if (block * BM + warp * 16 >= M) continue;
uint4 b;
{% for j, next in kernel.scores | batch(2) %}
float4 score{{ j }} = 0.0f, score{{ next }} = 0.0f;
{% for c in head %}
{{ ptx.load_matrices("b", "base + (keys + ((%d + member / 16) * 8 + member %% 8) * KEY_PITCH + %d * 2 + member / 8 %% 2) * 16" % (j, c)) }}
{{ ptx.multiply("score%d" % j, "query%d" % c, "b.x", "b.y") }}
{{ ptx.multiply("score%d" % next, "query%d" % c, "b.z", "b.w") }}
{% endfor %}
{% endfor %}
{{ fragments.softmax() }}
{% if kernel.half %}
{% for j, next in kernel.scores | batch(2) %}
{
  const uint4 a = {{ helper("pack_halves", 8) }}((float8)(score{{ j }}, score{{ next }}));
  {% for left, right in kernel.sums | batch(2) %}
  {{ ptx.load_matrices("b", "base + (values + (%d * 8 + member %% 16) * VALUE_PITCH + %d + member / 16) * 16" % (j, left), true) }}
  {{ ptx.multiply("sum%d" % left, "a", "b.x", "b.y") }}
  {{ ptx.multiply("sum%d" % right, "a", "b.z", "b.w") }}
  {% endfor %}
}
{% endfor %}
{% else %}
{% for j in kernel.scores %}
{
  // Keys 2t and 2t + 1 stand at the depths t and t + 4, where this work-item has their weights.
  const uint4 a = as_uint4(score{{ j }}.xzyw) + 0x1000;
  local const uint *const pair = (local const uint *)(tiles + values + ({{ j }} * 8 + t * 2) * VALUE_PITCH) + g;
  {% for n in kernel.sums %}
  {{ ptx.multiply("sum%d" % n, "a", "pair[%d * 8]" % n, "pair[%d * 8 + VALUE_PITCH * 4]" % n) }}
  {% endfor %}
}
{% endfor %}
{% endif %}
{% endcall %}
{{ fragments.finish() }}
