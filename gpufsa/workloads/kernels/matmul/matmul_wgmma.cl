{# A work-group computes BM by BN results, and a team of four warps WM by WN of them, 64 rows at a time. #}
{% import "staging.cl" as staging with context %}
{% import "wgmma.cl" as wgmma %}
{% set down, panel = range(schedule.team_rows // 64), kernel.panel %}
const int member = thread % 32, warp = thread / 32 % 4, team = thread / 128;
const int team_row = team / (BN / WN) * WM, team_column = team % (BN / WN) * WN;
{{ staging.own_block() }}
{{ staging.fetch_first() }}
float sums[WM / 64][WN / 2] = { {0.0f} };
{% for i in down %}
{{ wgmma.hold("sums[%d]" % i, "WN / 2") }}
{% endfor %}

{% call staging.each_step(wgmma.publish()) %}
const ulong a = {{ wgmma.operand("stage + team_row * %d" % (panel * 16), panel) }};
const ulong b = {{ wgmma.operand("stage + BM * CHUNKS * 16 + team_column * %d" % (panel * 16), panel) }};
{% call wgmma.start() %}
{% for c in range(0, schedule.chunks, 2) %}
{% for i in down %}
{% set a = "a + %d" % ((c // panel * schedule.rows + i * 64) * panel + c % panel) %}
{% set b = "b + %d" % (c // panel * schedule.columns * panel + c % panel) %}
{{ wgmma.multiply("sums[%d]" % i, schedule.team_columns, a, b) }}
{% endfor %}
{% endfor %}
{% endcall %}
{{ staging.fetch_next() }}
{{ wgmma.await_products(kernel.busy_stages - 1) }}
{% endcall %}
{{ wgmma.await_products(0) }}
{% for i in down %}
{{ wgmma.hold("sums[%d]" % i, "WN / 2") }}
{% endfor %}

{% call staging.each_result("WM / 32", "team_row + i / 2 * 64 + warp * 16 + i % 2 * 8", "team_column") %}
const float *const own = sums[i / 2] + v * 16 + i % 2 * 2;
const float8 total = (float8)(own[0], own[1], own[4], own[5], own[8], own[9], own[12], own[13]);
{{ store(kernel.result) }}
{% endcall %}
