{# Functions that kernels share. Each macro defines the function `name`. #}

{% macro floor_div(name) %}
int {{ name }}(int a, int b) { return a / b - (a % b < 0); }
{% endmacro %}

{% macro floor_mod(name) %}
int {{ name }}(int a, int b) { return a % b + (a % b < 0 ? b : 0); }
{% endmacro %}

{# With AVX-512, LLVM 14 keeps some truth values in mask registers, and may take one that it
   broadcasts from there for zero. This passes a value through an ordinary register. #}
{% macro opaque(name, T) %}
__attribute__((always_inline)) {{ T }} {{ name }}({{ T }} x) {
  #if defined(__clang__) && defined(__AVX512F__)
  __asm__("" : "+r"(x));
  #endif
  return x;
}
{% endmacro %}

{# Dividing by zero, or the lowest value by -1, would stop a CPU device with a signal. #}
{% macro integer_div(name, T) %}
{{ T }} {{ name }}({{ T }} a, {{ T }} b) {
  {% if T[0] != "u" %}
  if (b == -1) return as_{{ T }}(0 - as_u{{ T }}(a));
  {% endif %}
  return b == 0 ? 0 : a / b;
}
{% endmacro %}

{% macro integer_rem(name, T) %}
{{ T }} {{ name }}({{ T }} a, {{ T }} b) { return b == 0{{ " || b == -1" if T[0] != "u" }} ? 0 : a % b; }
{% endmacro %}

{% macro integer_pow(name, T) %}
{{ T }} {{ name }}({{ T }} base, {{ T }} exponent) {
  if (exponent < 0) return base == 1 ? 1 : base == -1 ? 1 - 2 * (exponent & 1) : 0;
  ulong result = 1, factor = base;
  for (; exponent; exponent >>= 1, factor *= factor) {
    if (exponent & 1) result *= factor;
  }
  return result;
}
{% endmacro %}

{% macro integer_shl(name, T) %}
{{ T }} {{ name }}({{ T }} a, {{ T }} n) { return (ulong)n < 8 * sizeof a ? (ulong)a << n : 0; }
{% endmacro %}

{% macro integer_shr(name, T) %}
{{ T }} {{ name }}({{ T }} a, {{ T }} n) { return (ulong)n < 8 * sizeof a ? a >> n : a < 0 ? -1 : 0; }
{% endmacro %}

{# a - x * y, exactly if that is below about one ulp of a. Each factor is split into halves of
   12 bits, whose products are exact; fma would do, but some GPUs emulate it very slowly. #}
{% macro residual(name, width) %}
{% set F, I = "float" ~ lanes(width), "int" ~ lanes(width) %}
{{ F }} {{ name }}({{ F }} a, {{ F }} x, {{ F }} y) {
  const {{ F }} x_high = as_{{ F }}(as_{{ I }}(x) & -4096), x_low = x - x_high;
  const {{ F }} y_high = as_{{ F }}(as_{{ I }}(y) & -4096), y_low = y - y_high;
  return a - x_high * y_high - x_high * y_low - x_low * y_high - x_low * y_low;
}
{% endmacro %}

{# Correct rounding where the device's own result may be some ulp off. One Newton step leaves two
   candidates, and an exact residual picks between them. Near the ends of the range, where a
   residual would overflow or be flushed to zero, the device's result stands. #}
{% macro rounded_div(name, width) %}
{% set F, I = "float" ~ lanes(width), "int" ~ lanes(width) %}
{% set residual = helper("residual", width) %}
{{ F }} {{ name }}({{ F }} dividend, {{ F }} divisor) {
  const {{ F }} rough = dividend / divisor;
  const {{ F }} a = fabs(dividend), b = fabs(divisor), size = fabs(rough);
  const {{ F }} step = {{ residual }}(a, size, b) / b;
  const {{ F }} near = size + step, left = {{ residual }}(a, near, b);
  const {{ F }} other = as_{{ F }}(as_{{ I }}(near) + (left > 0.0f ? ({{ I }})(1) : ({{ I }})(-1)));
  const {{ F }} best = 2.0f * fabs(left) > fabs(other - near) * b ? other : near;
  const {{ I }} in_range = a > 0x1p-78f && a < 0x1p126f && b > 0x1p-100f && size > 0x1p-100f && size < 0x1p126f;
  return in_range ? copysign(best, rough) : rough;
}
{% endmacro %}

{% macro rounded_sqrt(name, width) %}
{% set F, I = "float" ~ lanes(width), "int" ~ lanes(width) %}
{% set residual = helper("residual", width) %}
{{ F }} {{ name }}({{ F }} a) {
  const {{ F }} rough = sqrt(a);
  const {{ F }} step = {{ residual }}(a, rough, rough) / rough;
  const {{ F }} near = step * 0.5f + rough;
  const {{ F }} low = {{ residual }}(a, near, near) < 0.0f ? as_{{ F }}(as_{{ I }}(near) - 1) : near;
  const {{ F }} high = as_{{ F }}(as_{{ I }}(low) + 1);
  const {{ F }} best = {{ residual }}(a, low, high) > 0.0f ? high : low;
  return a > 0x1p-78f && a < 0x1p126f ? best : rough;
}
{% endmacro %}

{# NaN becomes `low`, as in onnxruntime's quantisation. #}
{% macro clamped(name, width) %}
{% set F = "float" ~ lanes(width) %}
__attribute__((always_inline)) {{ F }} {{ name }}({{ F }} x, float low, float high) {
  x = x > low ? x : ({{ F }})(low);
  return x < high ? x : ({{ F }})(high);
}
{% endmacro %}

{# a / b, correctly rounded by one step of Newton's method, if nothing overflows. #}
{% macro quotient(name, width) %}
{% set F = "float" ~ lanes(width) %}
{{ F }} {{ name }}({{ F }} a, float b, float inverse) {
  const {{ F }} first = a * inverse;
  return fma(fma(first, ({{ F }})(-b), a), ({{ F }})(inverse), first);
}
{% endmacro %}

{# Adding 1.5 * 2^23 to a small number leaves the nearest integer in the lowest bits. #}
{% macro nearest(name, width) %}
{% set I = "int" ~ lanes(width) %}
__attribute__((always_inline)) {{ I }} {{ name }}(float{{ lanes(width) }} x) { return as_{{ I }}(x + 12582912.0f) - 0x4b400000; }
{% endmacro %}

{% macro round_half(name, width) %}
{% set n = lanes(width) %}
float{{ n }} {{ name }}(float{{ n }} x) {
  ushort{{ n }} bits;
  vstore_half{{ n }}_rte(x, 0, (half *)&bits);
  return vload_half{{ n }}(0, (half *)&bits);
}
{% endmacro %}

{% macro double_to_half(name) %}
float {{ name }}(double x) {
  ushort bits;
  vstore_half_rte(x, 0, (half *)&bits);
  return vload_half(0, (half *)&bits);
}
{% endmacro %}

{% macro half_bits(name) %}
ushort {{ name }}(float x) {
  ushort bits;
  vstore_half_rte(x, 0, (half *)&bits);
  return bits;
}
{% endmacro %}

{% macro half_from_bits(name) %}
float {{ name }}(ushort bits) { return vload_half(0, (half *)&bits); }
{% endmacro %}

{# Exponent bits, mantissa bits, bias, the largest finite code, and the codes for overflow and NaN. #}
{% set SMALL_FLOATS = {
  "F8E4M3FN": (4, 3, 7, 126, 127, 127),
  "F8E4M3FNUZ": (4, 3, 8, 127, 128, 128),
  "F8E5M2": (5, 2, 15, 123, 124, 126),
  "F8E5M2FNUZ": (5, 2, 16, 127, 128, 128),
  "F6E2M3": (2, 3, 1, 31, 31, 32),
  "F6E3M2": (3, 2, 3, 31, 31, 32),
  "F4E2M1": (2, 1, 1, 7, 7, 8),
} %}

{% macro encode(name, kind) %}
{% if kind == "BF16" %}
ushort {{ name }}(float x) {
  const uint bits = as_uint(x);
  return isnan(x) ? bits >> 16 | 64 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
{% elif kind == "F8E8M0" %}
uchar {{ name }}(float x) {
  const uint bits = as_uint(x);
  if (bits == 0 || bits >= 0x7f800000) return 255;
  return bits <= 0x400000 ? 0 : (bits + 0x400000) >> 23;
}
{% else %}
{% set E, M, bias, largest, overflow, nan = SMALL_FLOATS[kind] %}
uchar {{ name }}(float x) {
  const uint sign = as_uint(x) >> 31 << {{ E + M }};
  if (isnan(x)) return {{ nan }}{{ " ^ sign" if E + M < 7 else " | sign" }};
  const float size = fmin(fabs(x), 1e9f);
  const int exponent = max((int)(as_uint(size) >> 23) - 127, {{ 1 - bias }});
  const uint code = ((exponent + {{ bias - 1 }}) << {{ M }}) + (uint)rint(ldexp(size, {{ M }} - exponent));
  {% if kind.endswith("UZ") %}
  if (code == 0) return 0;
  {% endif %}
  return (code > {{ largest }} ? {{ overflow }} : code) | sign;
}
{% endif %}
{% endmacro %}

{% macro decode(name, kind) %}
{% if kind == "BF16" %}
float {{ name }}(ushort bits) { return as_float((uint)bits << 16); }
{% elif kind == "F8E8M0" %}
float {{ name }}(uchar bits) { return bits == 255 ? NAN : as_float(bits ? (uint)bits << 23 : 0x400000u); }
{% else %}
{% set E, M, bias, largest, overflow, nan = SMALL_FLOATS[kind] %}
float {{ name }}(uchar bits) {
  const int code = bits & {{ 2 ** (E + M) - 1 }}, exponent = code >> {{ M }};
  const int mantissa = (code & {{ 2 ** M - 1 }}) + (exponent ? {{ 2 ** M }} : 0);
  float size = ldexp((float)mantissa, max(exponent, 1) - {{ bias + M }});
  {% if kind.endswith("UZ") %}
  if (bits == 128) return NAN;
  {% elif E + M == 7 %}
  if (code > {{ largest }}) size = code == {{ nan }} || code != {{ overflow }} ? NAN : INFINITY;
  {% endif %}
  return bits >> {{ E + M }} & 1 ? -size : size;
}
{% endif %}
{% endmacro %}

{# x = n ln 2 + r; the result is 2^(n - 1), which unlike 2^n is always finite, times a Taylor polynomial in r. #}
{% macro exp(name, width) %}
{% set F, U = "float" ~ lanes(width), "uint" ~ lanes(width) %}
__attribute__((always_inline)) {{ F }} {{ name }}({{ F }} x) {
  x = x > 89.0f ? ({{ F }})(89.0f) : x;
  // Results below the normal range become zero: denormal arithmetic is very slow.
  x = x < -87.5f ? ({{ F }})(-87.5f) : x;
  // Floats near 1.5 * 2^23 are whole, and with 126 more their last bits are the exponent of 2^(n - 1).
  const {{ F }} rounded = x * 1.44269504f + 12583038.0f;
  const {{ F }} n = rounded - 12583038.0f;
  {{ F }} r = n * -0.693359375f + x;
  r = n * 2.12194440e-4f + r;
  {{ F }} twice = r * (2.0f / 5040) + 2.0f / 720;
  {% for factorial in (120, 24, 6, 2, 1, 1) %}
  twice = twice * r + 2.0f / {{ factorial }};
  {% endfor %}
  return twice * as_{{ F }}(as_{{ U }}(rounded) << 23);
}
{% endmacro %}

{% macro tanh(name, width) %}
{% set F, I = "float" ~ lanes(width), "int" ~ lanes(width) %}
{% set exponential = helper("exp", width) %}
__attribute__((always_inline)) {{ F }} {{ name }}({{ F }} x) {
  const {{ I }} sign = as_{{ I }}(x) & (int)0x80000000;
  const {{ F }} size = as_{{ F }}(as_{{ I }}(x) ^ sign), s = x * x;
  const {{ F }} far = 1.0f - 2.0f / ({{ exponential }}(size + size) + 1.0f);
  // Near zero that difference cancels; the series does not.
  const {{ F }} series = (((s * (62.0f / 2835) - 17.0f / 315) * s + 2.0f / 15) * s - 1.0f / 3) * s;
  return size < 0.3f ? series * x + x : as_{{ F }}(as_{{ I }}(far) | sign);
}
{% endmacro %}

{# Abramowitz and Stegun's formula 7.1.26, and the series near zero. #}
{% macro erf(name, width) %}
{% set F, I = "float" ~ lanes(width), "int" ~ lanes(width) %}
{% set exponential = helper("exp", width) %}
__attribute__((always_inline)) {{ F }} {{ name }}({{ F }} x) {
  const {{ I }} sign = as_{{ I }}(x) & (int)0x80000000;
  const {{ F }} size = as_{{ F }}(as_{{ I }}(x) ^ sign), s = x * x;
  const {{ F }} t = 1.0f / (size * 0.3275911f + 1.0f);
  const {{ F }} p = (((t * 1.061405429f - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f;
  const {{ F }} far = 1.0f - p * t * {{ exponential }}(s > 30.0f ? ({{ F }})(-30.0f) : -s);
  const {{ F }} series = (((s * (1.0f / 216) - 1.0f / 42) * s + 0.1f) * s - 1.0f / 3) * s + 1.0f;
  return size < 0.35f ? series * x * 1.12837917f : as_{{ F }}(as_{{ I }}(far) | sign);
}
{% endmacro %}

{# The rough functions are for results that are rounded to halves. Their errors are below 1e-6 of the result, or
   for erf and tanh of one. The form "ptx" has NVIDIA's approximate instructions. #}
{% macro instruction(name, text, width, operands) %}
{% set F = "float" ~ lanes(width) %}
{{ F }} {{ name }}({% for x in operands %}{{ ", " if not loop.first }}{{ F }} {{ x }}{% endfor %}) {
  float result[{{ width }}];
  {% for i in range(width) %}
  asm("{{ text }} %0{% for x in operands %}, %{{ loop.index }}{% endfor %};" : "=f"(result[{{ i }}]) : {% for x in operands %}{{ ", " if not loop.first }}"f"({{ x }}{{ ".s%x" % i if width > 1 }}){% endfor %});
  {% endfor %}
  return {{ "vload%d(0, result)" % width if width > 1 else "result[0]" }};
}
{% endmacro %}

{% macro rough_exp2(name, width, form) %}
{% set F = "float" ~ lanes(width) %}
{{ instruction(name, "ex2.approx.ftz.f32", width, "x") if form == "ptx" else "%s %s(%s x) { return exp2(x); }" % (F, name, F) }}
{% endmacro %}

{% macro rough_inverse(name, width, form) %}
{% set F = "float" ~ lanes(width) %}
{{ instruction(name, "rcp.approx.ftz.f32", width, "x") if form == "ptx" else "%s %s(%s x) { return 1.0f / x; }" % (F, name, F) }}
{% endmacro %}

{% macro rough_div(name, width, form) %}
{% set F = "float" ~ lanes(width) %}
{{ instruction(name, "div.full.f32", width, "xy") if form == "ptx" else "%s %s(%s x, %s y) { return x / y; }" % (F, name, F, F) }}
{% endmacro %}

{% macro rough_exp(name, width, form) %}
{% set F = "float" ~ lanes(width) %}
{{ F }} {{ name }}({{ F }} x) { return {{ helper("rough_exp2", width, form) }}(x * 1.44269504f); }
{% endmacro %}

{% macro rough_tanh(name, width, form) %}
{% set F = "float" ~ lanes(width) %}
{{ F }} {{ name }}({{ F }} x) {
  return 1.0f - 2.0f * {{ helper("rough_inverse", width, form) }}({{ helper("rough_exp2", width, form) }}(x * 2.88539008f) + 1.0f);
}
{% endmacro %}

{# The polynomial is a minimax fit to the logarithm of 1 - erf. #}
{% macro rough_erf(name, width, form) %}
{% set F = "float" ~ lanes(width) %}
{{ F }} {{ name }}({{ F }} x) {
  const {{ F }} size = fabs(x);
  const {{ F }} p = (((size * -0.0029441572f + 0.02959004f) * size - 0.14866563f) * size - 0.91850937f) * size - 1.627889f;
  return copysign(1.0f - {{ helper("rough_exp2", width, form) }}(p * size), x);
}
{% endmacro %}

{# A load whose line is the first to leave the caches. #}
{% macro streamed(name) %}
__attribute__((always_inline)) uint4 {{ name }}(global const uint4 *address) {
  uint x, y, z, w;
  asm("ld.global.cs.nc.v4.u32 {{ "{%0, %1, %2, %3}" }}, [%4];" : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"(address));
  return (uint4)(x, y, z, w);
}
{% endmacro %}

{# What the member of this warp holds whose number differs by the bits of `distance`. All must ask together. #}
{% macro exchanged(name, T, width) %}
{% set V = T ~ lanes(width) %}
__attribute__((always_inline)) {{ V }} {{ name }}({{ V }} x, int distance) {
  {% if width == 1 %}
  uint bits;
  asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=r"(bits) : "r"(as_uint(x)), "r"(distance));
  return as_{{ T }}(bits);
  {% else %}
  {% set half = helper("exchanged", T, width // 2) %}
  return ({{ V }})({{ half }}(x.lo, distance), {{ half }}(x.hi, distance));
  {% endif %}
}
{% endmacro %}

{# NVIDIA's compiler moves vload_halfN and vstore_halfN one element at a time; these move whole words. #}
{% macro pack_halves(name, width) %}
uint{{ lanes(width // 2) }} {{ name }}(float{{ width }} x) {
  {% if width == 2 %}
  uint bits;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(x.x), "f"(x.y));
  return bits;
  {% else %}
  return (uint{{ width // 2 }})({{ helper("pack_halves", width // 2) }}(x.lo), {{ helper("pack_halves", width // 2) }}(x.hi));
  {% endif %}
}
{% endmacro %}

{% macro unpack_halves(name, width) %}
float{{ width }} {{ name }}(uint{{ lanes(width // 2) }} bits) {
  {% if width == 2 %}
  float x, y;
  asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }" : "=f"(x), "=f"(y) : "r"(bits));
  return (float2)(x, y);
  {% else %}
  return (float{{ width }})({{ helper("unpack_halves", width // 2) }}(bits.lo), {{ helper("unpack_halves", width // 2) }}(bits.hi));
  {% endif %}
}
{% endmacro %}

{# `sum` plus the products of 16 pairs of signed bytes. #}
{% macro dot4(name, form) %}
{% if form == "ptx" %}
int {{ name }}_word(int a, int b, int sum) {
  int result;
  asm("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(sum));
  return result;
}
{% else %}
#ifdef cl_arm_integer_dot_product_int8
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
#endif
int {{ name }}_word(int a, int b, int sum) {
  #if defined(cl_khr_integer_dot_product) && defined(__opencl_c_integer_dot_product_input_4x8bit_packed)
  return sum + dot_4x8packed_ss_int(as_uint(a), as_uint(b));
  #elif defined(cl_arm_integer_dot_product_int8)
  return sum + arm_dot(as_char4(a), as_char4(b));
  #else
  const char4 x = as_char4(a), y = as_char4(b);
  return sum + x.s0 * y.s0 + x.s1 * y.s1 + x.s2 * y.s2 + x.s3 * y.s3;
  #endif
}
{% endif %}
int {{ name }}(int4 a, int4 b, int sum) {
  {% for i in range(4) %}
  sum = {{ name }}_word(a.s{{ i }}, b.s{{ i }}, sum);
  {% endfor %}
  return sum;
}
{% endmacro %}

{# `sum` plus, in each lane, the products of four bytes below 16 with the four signed bytes of x. #}
{% macro dot_nibbles(name, width, form) %}
{% set I, U = "int" ~ width, "uint" ~ width %}
{% if width == 4 %}
{% set word = helper("dot4", form) ~ "_word" %}
int4 {{ name }}(uint4 codes, int x, int4 sum) {
  return (int4)({% for i in range(4) %}{{ ", " if i }}{{ word }}(codes.s{{ i }}, x, sum.s{{ i }}){% endfor %});
}
{% else %}
{% set halves = helper("dot_nibbles", width // 2, form) %}
__attribute__((always_inline)) {{ I }} {{ name }}({{ U }} codes, int x, {{ I }} sum) {
  #if defined(__clang__) && defined({{ "__AVX512VNNI__" if width == 16 else "__AVXVNNI__" }})
  return __builtin_ia32_vpdpbusd{{ 32 * width }}(sum, as_{{ I }}(codes), ({{ I }})(x));
  #elif defined(__clang__) && defined({{ "__AVX512BW__" if width == 16 else "__AVX2__" }})
  typedef char bytes __attribute__((ext_vector_type({{ 4 * width }})));
  typedef short shorts __attribute__((ext_vector_type({{ 2 * width }})));
  const shorts pairs = __builtin_ia32_pmaddubsw{{ 32 * width }}(__builtin_astype(codes, bytes), __builtin_astype(({{ I }})(x), bytes));
  return sum + __builtin_ia32_pmaddwd{{ 32 * width }}(pairs, (shorts)(1));
  #else
  return ({{ I }})({{ halves }}(codes.lo, x, sum.lo), {{ halves }}(codes.hi, x, sum.hi));
  #endif
}
{% endif %}
{% endmacro %}

{# `sum` plus the products of the four unsigned bytes in each int of a with the four signed ones in b. #}
{% macro vnni(name, width) %}
__attribute__((always_inline)) int{{ width }} {{ name }}(int{{ width }} a, int{{ width }} b, int{{ width }} sum) {
  return __builtin_ia32_vpdpbusd{{ 32 * width }}(sum, a, b);
}
{% endmacro %}

{# The least of a vector's lanes. #}
{% macro least(name, width) %}
uint {{ name }}(uint{{ width }} x) {
  return {{ "min(x.lo, x.hi)" if width == 2 else helper("least", width // 2) ~ "(min(x.lo, x.hi))" }};
}
{% endmacro %}

{# Each int holds two shorts. The sums of their products. #}
{% macro dot2(name, width) %}
__attribute__((always_inline)) int{{ width }} {{ name }}(int{{ width }} a, int{{ width }} b) {
  #if defined(__clang__) && defined({{ "__AVX512BW__" if width == 16 else "__AVX2__" }})
  typedef short shorts __attribute__((ext_vector_type({{ 2 * width }})));
  return __builtin_ia32_pmaddwd{{ 32 * width }}(__builtin_astype(a, shorts), __builtin_astype(b, shorts));
  #else
  return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
  #endif
}
{% endmacro %}

{# OpenCL's own prefetch does nothing on PoCL. #}
{% macro fetch_ahead(name) %}
__attribute__((always_inline)) void {{ name }}(size_t address) {
  #if defined(__clang__) && (defined(__SSE2__) || defined(__ARM_NEON))
  __builtin_prefetch((const void *)address, 0, 2);
  #endif
}
{% endmacro %}

{# For a chain on x86-64 Linux: the next part of a kernel, as a range of its work-groups, or an empty one.
   It waits before it draws, so a thread that gives way (sched_yield) holds nobody up. #}
{% macro draw_part(name) %}
__attribute__((noinline)) uint2 {{ name }}(global uint *tickets, global uint *done, uint earlier, ulong parts, ulong groups) {
  for (uint polls = 0; __atomic_load_n(done, __ATOMIC_ACQUIRE) < earlier; ++polls) {
    long call = 24;
    if (polls < 4096) __builtin_ia32_pause();
    else __asm__ volatile("syscall" : "+a"(call) : : "rcx", "r11", "memory");
  }
  for (uint part; (part = __atomic_load_n(tickets, __ATOMIC_RELAXED) - earlier) < parts;) {
    if (__sync_bool_compare_and_swap(tickets, earlier + part, earlier + part + 1)) {
      return (uint2)((uint)(groups * part / parts), (uint)(groups * (part + 1) / parts));
    }
  }
  return 0;
}
{% endmacro %}
