{# A work-item computes all channels of MC pixels, in register tiles of MR pixels by one vector.
   The sum s<row>_<diagonal> is over the TAPS of a window. Rows past the last repeat it. #}
{% set V, weights = "float" ~ kernel.width, kernel.weights %}
{% set rows, diagonals = range(schedule.rows), range(kernel.work.channels) %}
for (int first = group * MC; first < min((int)group * MC + MC, M); first += MR) {
  {% for i in rows %}
  const int m{{ i }} = min(first + {{ i }}, M - 1);
  {% endfor %}
  for (int batch = 0; batch < BATCHES; ++batch) {
    {% for i in rows %}
    {{ V }} {% for d in diagonals %}{{ ", " if d }}s{{ i }}_{{ d }} = 0.0f{% endfor %};
    {% endfor %}
    const global {{ element(weights) }} *b = {{ buffer(weights) }} + batch * K * {{ kernel.width }};
    #pragma unroll 1
    for (int tap = 0; tap < TAPS; ++tap, b += {{ diagonals | length * kernel.width }}) {
      {% for i in rows %}
      {{ assign("const %s a%d" % (V, i), kernel.pixel(i), kernel.width) }}
      {% endfor %}
      {% for d in diagonals %}
      const {{ V }} b{{ d }} = {{ vector_at(weights, "b + %d" % (d * kernel.width), kernel.width) }};
      {% for i in rows %}s{{ i }}_{{ d }} += a{{ i }} * b{{ d }}; {% endfor +%}
      {% endfor %}
    }
    {{ V }} totals[MR];
    {% for i in rows %}
    totals[{{ i }}] = {% for d in diagonals %}{{ " + " if d }}s{{ i }}_{{ d }}.{{ kernel.turn(d) }}{% endfor %};
    {% endfor %}
    #pragma unroll 1
    for (int m = first; m < min(first + MR, M); ++m) {
      const {{ V }} total = totals[m - first];
      {{ store(kernel.result) }}
    }
  }
}
