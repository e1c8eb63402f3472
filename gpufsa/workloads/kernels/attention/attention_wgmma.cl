{# A team of four warps has 64 queries. #}
{% import "ptx.cl" as ptx with context %}
{% import "fragments.cl" as fragments with context %}
{% import "wgmma.cl" as wgmma %}
{% set panel, columns = kernel.panel, kernel.value_chunks * 8 %}
{% macro place(tile) %}{{ ptx.swizzled("line", "chunk", tile.lines, panel) }}{% endmacro %}
{{ fragments.start(place) }}
const ulong queries = {{ wgmma.operand("base + warp / 4 * %d" % (64 * panel * 16), panel) }};

{% call fragments.each_tile(place, wgmma.publish()) %}
if (block * BM + warp / 4 * 64 >= M) continue;
float dots[BN / 2];
const ulong key = {{ wgmma.operand("base + keys * 16", panel) }};
{% call wgmma.start() %}
{% for c in range(0, kernel.key_chunks, 2) %}
{% set a = "queries + %d" % (c // panel * schedule.queries * panel + c % panel) %}
{% set b = "key + %d" % (c // panel * schedule.keys * panel + c % panel) %}
{{ wgmma.multiply("dots", schedule.keys, a, b, adds=not loop.first) }}
{% endfor %}
{% endcall %}
{{ wgmma.await_products(0) }}
{{ wgmma.hold("dots", "BN / 2") }}
{% for j in kernel.scores %}
float4 score{{ j }} = vload4({{ j }}, dots);
{% endfor %}
{{ fragments.softmax() }}

float sums[{{ columns // 2 }}];
{% for n in kernel.sums %}
vstore4(sum{{ n }}, {{ n }}, sums);
{% endfor %}
{% for j, next in kernel.scores | batch(2) %}
const uint4 shares{{ j }} = {{ helper("pack_halves", 8) }}((float8)(score{{ j }}, score{{ next }}));
{% endfor %}
const ulong value = {{ wgmma.operand("base + values * 16", panel, schedule.keys * panel * 16) }};
{{ wgmma.hold("sums", columns // 2) }}
{% call wgmma.start() %}
{% for j in kernel.scores[::2] %}
{{ wgmma.multiply("sums", columns, "shares%d" % j, "value + %d" % (j * 8 * panel), a_is_fragment=true) }}
{% endfor %}
{% endcall %}
{{ wgmma.await_products(0) }}
{{ wgmma.hold("sums", columns // 2) }}
{% for n in kernel.sums %}
sum{{ n }} = vload4({{ n }}, sums);
{% endfor %}
{% endcall %}
{{ fragments.finish() }}
