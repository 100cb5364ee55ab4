"""The C++ that reduces a block's terms, and then the blocks' results."""

PRELUDE = """
// Buffers terms, and then combines them in vector lanes. Each lane uses compensated summation
// between batches, so a long sum has only the rounding error of 16 terms.
template <Combine C, class T, int ROW> struct Accumulator {
  static constexpr int LANES = 128 / sizeof(T), BATCH = 16 * LANES;
  static constexpr bool IS_FLOAT_SUM = C == ADD && T(0.5) != 0;
  alignas(64) T waiting[BATCH + ROW], sums[LANES], errors[LANES];
  const T start;
  Index count = 0;

  Accumulator(T start) : start(start) {
    for (int lane = 0; lane < LANES; ++lane) sums[lane] = start, errors[lane] = 0;
  }
  INLINE void merge(T& sum, T& error, T part) {
    const T next = combine<C>(sum, part), added = next - sum;
    if (IS_FLOAT_SUM) error += (sum - (next - added)) + (part - added);
    sum = next;
  }
  void add(const T* terms, Index length) {
    for (Index at = 0; at < length;) {
      const Index stop = minimum<Index>(length, at + BATCH);
      T parts[LANES];
      for (int lane = 0; lane < LANES; ++lane) parts[lane] = start;
      for (; at + LANES <= stop; at += LANES) {
        #pragma omp simd
        for (int lane = 0; lane < LANES; ++lane)
          parts[lane] = combine<C>(parts[lane], terms[at + lane]);
      }
      for (int lane = 0; at < stop; ++at, ++lane) parts[lane] = combine<C>(parts[lane], terms[at]);
      #pragma omp simd
      for (int lane = 0; lane < LANES; ++lane) merge(sums[lane], errors[lane], parts[lane]);
    }
  }
  T* next_row() { return waiting + count; }
  void add_row(Index length) {
    if ((count += length) >= BATCH) add(waiting, count), count = 0;
  }
  T result() {
    add(waiting, count);
    for (int half = LANES / 2; half; half /= 2) {
      #pragma omp simd
      for (int lane = 0; lane < half; ++lane) {
        errors[lane] += errors[lane + half];
        merge(sums[lane], errors[lane], sums[lane + half]);
      }
    }
    // The error of an infinite sum is NaN.
    return IS_FLOAT_SUM && errors[0] == errors[0] ? sums[0] + errors[0] : sums[0];
  }
};
// The third parameter is the number of threads, which only CUDA's `total` uses.
template <Combine C, int COUNT, int, class T> INLINE T total(const T* partials, T start) {
  if (COUNT == 1) return partials[0];
  Accumulator<C, T, 0> accumulator(start);
  accumulator.add(partials, COUNT);
  return accumulator.result();
}
"""
