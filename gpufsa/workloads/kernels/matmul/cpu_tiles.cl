{# The register tile of the CPU templates: the vectors c<row>_<column>. #}

{% macro each(pattern, rows=schedule.rows) %}
{% for i in range(rows) %}
{% for v in range(schedule.vectors) %}{{ pattern.format(i=i, v=v, c="c%d_%d" % (i, v)) }}; {% endfor +%}
{% endfor %}
{% endmacro %}

{# Adds a(i, j) * b(j, v) over j. The weights at `ahead`, which a later tile needs, are fetched meanwhile.
   With ++j in the loop's head, LLVM may move all the sums behind all the loads, and run out of registers. #}
{% macro multiply(depth, a, b, ahead=none, rows=schedule.rows) %}
#pragma unroll 2
for (long j = 0; j < {{ depth }};) {
  {% if ahead %}
  {{ helper("fetch_ahead") }}({{ ahead }});
  {% endif %}
  {% for v in range(schedule.vectors) %}
  const float{{ kernel.width }} b{{ v }} = {{ b.format(v=v) }};
  {% endfor %}
  {% for i in range(rows) %}
  const float{{ kernel.width }} a{{ i }} = {{ a.format(i=i) }};
  {% for v in range(schedule.vectors) %}c{{ i }}_{{ v }} += a{{ i }} * b{{ v }}; {% endfor +%}
  {% endfor %}
  ++j;
}
{% endmacro %}
