{# ROW_THREADS work-items share a row, and their numbers are APART by so many. Their results meet first within
   a warp, where it can exchange them, and then in local memory. #}
{% set near, fan = kernel.members_in_a_warp, kernel.sizes.FAN %}
{% macro each_step(name) %}
{% set steps = kernel.sizes[name] %}
{% if kernel.is_written_out(steps) %}
#pragma unroll
for (int turn = 0; turn < ({{ name }} + ROW_THREADS - 1) / ROW_THREADS; ++turn) {
  const int step = turn * ROW_THREADS + member;
  {{ "if (step >= %s) break;" % name if steps % kernel.row_threads }}
{% else %}
{{ "#pragma unroll %d" % kernel.work.profile.maps.unrolled_steps if kernel.work.profile.maps.unrolled_steps }}
for (int step = member; step < {{ name }}; step += ROW_THREADS) {
{% endif %}
  {{ caller() }}
}
{% endmacro %}
const int member = thread / APART % ROW_THREADS;
const int wanted = (group * THREADS + thread) / (ROW_THREADS * APART) * APART + thread % APART;
// Work-items past the last row repeat it, so that all of them reach the barriers.
const int row = min(wanted, ROWS - 1);
{% set early, result = kernel.epilogue %}
{% for load in early %}
{{ load.ctype }} {{ load.name }}[(VECTORS + ROW_THREADS - 1) / ROW_THREADS];
{% call each_step("VECTORS") %}
{{ assign(load.name ~ "[turn]", load.value, load.width) }}
{% endcall %}
{% endfor %}
{% for pass in kernel.loops.passes %}
{% set dtype, width = pass.term.dtype, pass.result_width %}
{{ ctype(dtype, width) }} {{ pass.name }};
{
  {{ assign(ctype(dtype, pass.width) ~ " partial", pass.start, pass.width) }}
  {% call each_step("STEPS%d" % loop.index0) %}
  {% for tensor, offset in kernel.fetched_ahead(loop.index0) %}
  {{ assign("%s((size_t)%s + sizeof(%s) * (size_t)({}))" % (helper("fetch_ahead"), buffer(tensor), element(tensor)), offset) }}
  {% endfor %}
  {{ assign("partial", pass.accumulated, pass.width) }}
  {% endcall %}
  {{ assign(pass.name, pass.result, width) }}
  {% if near > 1 %}
  #pragma unroll
  for (int distance = APART; distance < {{ near }} * APART; distance *= 2) {
    const {{ ctype(dtype, width) }} other = {{ helper("exchanged", ctype(dtype), width) }}({{ pass.name }}, distance);
    {{ assign(pass.name, pass.with_result("other"), width) }}
  }
  {% endif %}
  {% if kernel.row_threads > near %}
  local {{ ctype(dtype, width) }} *shares = shares{{ loop.index0 }} + thread - member * APART;
  shares[member * APART] = {{ pass.name }};
  barrier(CLK_LOCAL_MEM_FENCE);
  {% if kernel.row_threads > fan %}
  if (member < FAN) {
    for (int i = member + FAN; i < ROW_THREADS; i += FAN) {
      {{ assign(pass.name, pass.with_result("shares[i * APART]"), width) }}
    }
    shares[member * APART] = {{ pass.name }};
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  {% endif %}
  {{ pass.name }} = shares[0];
  for (int i = {{ near }}; i < FAN; i += {{ near }}) {
    {{ assign(pass.name, pass.with_result("shares[i * APART]"), width) }}
  }
  {% endif %}
}
{% endfor %}
if (row == wanted) {
  {% call each_step("VECTORS") %}
  {{ store(result) }}
  {% endcall %}
}
