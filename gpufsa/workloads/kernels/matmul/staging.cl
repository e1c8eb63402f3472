{# What the templates of a StagedMatmul share. #}
{% import "ptx.cl" as ptx with context %}

{# The last block of rows overlaps the one before. Were it to repeat the last row, its loads would queue for that. #}
{% macro own_block() %}
const int n_block = group % COLUMN_BLOCKS, batch = group / (ROW_BLOCKS * COLUMN_BLOCKS);
const int first_row = max(min((int)(group / COLUMN_BLOCKS % ROW_BLOCKS) * BM, M - BM), 0);
const uint base = (uint)tiles;
{% endmacro %}

{# Starts both operands' tile `step` on its way to the place `filling`. #}
{% macro fetch() %}
{% for operand in kernel.operands %}
{% call ptx.each_chunk(operand.lines, schedule.chunks, operand.along_depth) %}
{% set place = ptx.swizzled("line", "chunk", operand.lines, kernel.panel) %}
{% if operand.name == "a" %}
const int m = min(first_row + line, M - 1);
{{ ptx.put(operand.chunk, "filling + " ~ place) }}
{% else %}
// Columns are shuffled within 32, so that each work-item ends up with eight neighbours.
const int n = n_block * BN + (line & ~30) + (line & 6) * 4 + (line & 24) / 4;
{{ ptx.put(operand.chunk, "filling + BM * CHUNKS + " ~ place) }}
{% endif %}
{% endcall %}
{% endfor %}
{% endmacro %}

{% macro fetch_first() %}
#pragma unroll {{ "" if kernel.is_unrolled else 1 }}
for (int step = 0; step < AHEAD; ++step) {
  const int filling = step * STAGE;
  if (step < STEPS) {
    {{ fetch() }}
  }
  {{ ptx.commit_copies() }}
}
{% endmacro %}

{# The loop along the depth. Its body multiplies the tiles at the address `stage`, and calls `fetch_next`. #}
{% macro each_step(fence="") %}
int ready = 0, filling = AHEAD * STAGE;
#pragma unroll {{ "" if kernel.is_unrolled else 1 }}
for (int step = AHEAD; step < STEPS + AHEAD; ++step) {
  {{ ptx.await_copies(kernel.ahead - 1) }}
  {{ fence }}
  barrier(CLK_LOCAL_MEM_FENCE);
  const uint stage = base + ready * 16;
  {{ caller() }}
  ready = ready == (STAGES - 1) * STAGE ? 0 : ready + STAGE;
  filling = filling == (STAGES - 1) * STAGE ? 0 : filling + STAGE;
}
{% endmacro %}

{% macro fetch_next() %}
{% if kernel.fetches_in_loop %}
if (step < STEPS) {
  {{ fetch() }}
}
{% endif %}
{{ ptx.commit_copies() }}
{% endmacro %}

{# A work-item's results: `rows` by WN / 32 vectors, counted in i and v. They lie at `row` and from `column` on. #}
{% macro each_result(rows, row, column) %}
#pragma unroll
for (int i = 0; i < {{ rows }}; ++i) {
  // Rows past the end store the last again: a branch would make the loads wait for one another.
  const int m = min(first_row + {{ row }} + member / 4, M - 1);
  #pragma unroll
  for (int v = 0; v < WN / 32; ++v) {
    const int nv = (n_block * BN + {{ column }}) / 8 + v * 4 + member % 4;
    {{ caller() }}
  }
}
{% endmacro %}
