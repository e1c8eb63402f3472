{% import "ptx.cl" as ptx %}
{% set functions = kernel.functions.values() | list %}
{% macro variable(parameter, position) %}{{ "pointer" if "*" in parameter.ctype else "number" }}{{ position }}{% endmacro %}
local union {
  {% for function in functions %}
  {{ function.name }}_part_arrays of{{ loop.index0 }};
  {% endfor %}
} arrays __attribute__((aligned({{ kernel.alignment }})));
local uint drawn;
volatile global uint *const tickets = {{ counters }}, *const done = {{ counters }} + 32;
if (thread == 0) drawn = atomic_inc(tickets);
barrier(CLK_LOCAL_MEM_FENCE);
const uint ticket = drawn;

// The arguments are picked first, so that a function's code is here once however often it runs.
// `earlier` is the first ticket of the kernel before.
uint part = ticket, earlier = 0;
int function = 0;
{% for position in range(kernel.most_parameters) %}
global const void *pointer{{ position }} = 0;
long number{{ position }} = 0;
{% endfor %}
do {
  {% for function, groups, arguments in steps %}
  if (part < {{ groups }}) {
    function = {{ functions.index(function) }};
    {% for parameter in function.parameters.values() %}
    {{ variable(parameter, loop.index0) }} = {{ arguments[loop.index0] }};
    {% endfor %}
    break;
  }
  earlier = ticket - part;
  part -= {{ groups }};
  {% endfor %}
} while (0);

if (thread == 0) {
  {{ ptx.await_count("done", "ticket - part", "earlier") }}
}
barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
switch (function) {
  {% for function in functions %}
  case {{ loop.index0 }}:
  {% if function.kernel.threads < kernel.threads %}
  // Barriers do not wait for work-items that have exited.
  if (thread >= {{ function.kernel.threads }}) asm volatile("exit;");
  {% endif %}
  {{ function.name }}_part(part, &arrays.of{{ loop.index0 }}{% for p in function.parameters.values() %}, ({{ p.ctype }}){{ variable(p, loop.index0) }}{% endfor %});
  break;
  {% endfor %}
}
barrier(CLK_GLOBAL_MEM_FENCE);
if (thread == 0) {
  {{ ptx.fence() }}
  if (atomic_inc(done) + 1 == get_num_groups(0)) *tickets = 0, *done = 0;
}
