{# TAKEN runs are loaded together. Those past the last repeat it, and are left out. #}
{% import "few_queries.cl" as few with context %}
{% set exp = helper("exp", 1) if "exp" in kernel.work.profile.slow_functions else "exp" %}
const int unit = group;
for (int place = thread; place < min(BM, QUERIES - unit % BLOCKS * BM) * WIDTH; place += THREADS) {
  const int i = place / WIDTH, nv = place % WIDTH;
  float2 scale = (float2)(-INFINITY, 0.0f);
  float{{ kernel.width }} total = 0.0f;
  #pragma unroll 1
  for (int first = 0; first < SPLITS; first += TAKEN) {
    float2 scales[TAKEN];
    float{{ kernel.width }} sums[TAKEN];
    float top = scale.x;
    #pragma unroll
    for (int j = 0; j < TAKEN; ++j) {
      const int split = min(first + j, SPLITS - 1);
      {{ assign("scales[j]", kernel.scale, 2) }}
      {{ assign("sums[j]", kernel.sum, kernel.width) }}
      top = fmax(top, scales[j].x);
    }
    // While all is masked there is nothing to shift by.
    const float shift = top == -INFINITY ? 0.0f : top, fade = {{ exp }}(scale.x - shift);
    total *= fade, scale = (float2)(top, scale.y * fade);
    #pragma unroll
    for (int j = 0; j < TAKEN; ++j) {
      const float share = {{ exp }}(scales[j].x - shift);
      if (first + j < SPLITS) total += sums[j] * share, scale.y += scales[j].y * share;
    }
  }
  {{ few.finish() }}
}
