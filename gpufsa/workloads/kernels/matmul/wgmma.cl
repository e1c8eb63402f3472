{# Hopper's products of halves. A team of four warps starts one, which goes on in the background. It has 64 rows,
   16 for each warp, and its sums are a private array of floats, laid out as fragments side by side. #}

{# Lets products read what this work-item has put into local memory. A barrier must follow. #}
{% macro publish() %}
asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
{% endmacro %}

{# Describes the swizzled tile at an address. `pitch` is the bytes between its panels. #}
{% macro operand(address, panel, pitch=16) -%}
upsample({{ {8: 1, 4: 2}[panel] }}u << 30 | {{ panel * 8 }}u, {{ pitch // 16 }}u << 16 | ({{ address }}) / 16)
{%- endmacro %}

{# Keeps the compiler from moving the uses of sums past this point. #}
{% macro hold(sums, count) %}
#pragma unroll
for (int i = 0; i < {{ count }}; ++i) asm volatile("" : "+f"({{ sums }}[i]) :: "memory");
{% endmacro %}

{# The products in the body become a batch. #}
{% macro start() %}
asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
{{ caller() }}
asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
{% endmacro %}

{% macro await_products(but) %}
asm volatile("wgmma.wait_group.sync.aligned {{ but }};" ::: "memory");
{% endmacro %}

{# Multiplies 16 deep. `b` is an operand. So is `a`, or else it is a fragment, and then b's lines run along the depth. #}
{% macro multiply(sums, columns, a, b, a_is_fragment=false, adds=true) %}
{% set n = columns // 2 %}
{% set inputs = [a ~ ".x", a ~ ".y", a ~ ".z", a ~ ".w"] if a_is_fragment else [a] %}
asm volatile("wgmma.mma_async.sync.aligned.m64n{{ columns }}k16.f32.f16.f16 {{ "{" }}{% for i in range(n) %}%{{ i }}{{ ", " if not loop.last }}{% endfor %}{{ "}" }}, "
"{{ "{" if a_is_fragment }}{% for _ in inputs %}%{{ n + loop.index0 }}{{ ", " if not loop.last }}{% endfor %}{{ "}" if a_is_fragment }}, %{{ n + inputs | length }}, {{ adds | int }}, 1, 1, {{ "1" if a_is_fragment else "0, 0" }};"
: {% for i in range(n) %}"{{ "+" if adds else "=" }}f"({{ sums }}[{{ i }}]){{ ", " if not loop.last }}{% endfor %}

: {% for input in inputs %}"{{ "r" if a_is_fragment else "l" }}"({{ input }}), {% endfor %}"l"({{ b }}) : "memory");
{% endmacro %}
