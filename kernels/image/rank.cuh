// Softmax and the best classes of one row of scores, by ROW_LANES lanes that trade values through from_lane.
#pragma once

#include "image/elements.cuh"

enum { SOFTMAX_AUTO, SOFTMAX_ON, SOFTMAX_OFF }; // as kiln_softmax

typedef struct Ranked { // as kiln_class
  i32 index;
  float score;
} Ranked;

typedef struct RankParams {
  const void *scores;
  Ranked *best;
  i32 type, class_count, top, softmax;
  float threshold;
} RankParams;

FN float float_from_lane(float value, int mask) {
  FloatBits traded;
  traded.value = value;
  traded.bits = from_lane(traded.bits, mask);
  return traded.value;
}

FN float lanes_sum(float value) {
  ROLLED for (int mask = 1; mask < ROW_LANES; mask *= 2) value += float_from_lane(value, mask);
  return value;
}

// Equal scores go by index.
FN bool ranks_before(Ranked a, Ranked b) {
  return a.score > b.score || (a.score == b.score && a.index < b.index);
}

FN Ranked better_of(Ranked a, Ranked b) {
  return b.index < 0 || (a.index >= 0 && ranks_before(a, b)) ? a : b;
}

// The best class after `previous`; index -1 stands for none, in both.
FN Ranked next_class(const RankParams *p, i64 start, int lane, Ranked previous) {
  Ranked best = {-1, 0};
  ROLLED for (int i = lane; i < p->class_count; i += ROW_LANES) {
    const Ranked candidate = {i, load_element(p->scores, p->type, start + i)};
    if (previous.index < 0 || ranks_before(previous, candidate)) best = better_of(best, candidate);
  }
  ROLLED for (int mask = 1; mask < ROW_LANES; mask *= 2) {
    const Ranked other = {(i32)from_lane((u32)best.index, mask), float_from_lane(best.score, mask)};
    best = better_of(best, other);
  }
  return best;
}

FN void rank_row(const RankParams *p, int row, int lane) {
  const i64 start = (i64)row * p->class_count;
  const Ranked none = {-1, 0};
  Ranked *best = p->best + (i64)row * p->top, current = next_class(p, start, lane, none);
  const float highest = current.score;
  float exponentials = 0, total = 0, negatives = 0;
  ROLLED for (int i = lane; i < p->class_count; i += ROW_LANES) {
    const float score = load_element(p->scores, p->type, start + i);
    exponentials += expf(score - highest);
    total += score;
    negatives += score < 0 ? 1.0f : 0.0f;
  }
  exponentials = lanes_sum(exponentials);
  total = lanes_sum(total);
  negatives = lanes_sum(negatives);
  // The slack covers probabilities that were rounded to 8 bits. A lone score has nothing to compete with.
  const bool probabilities = (negatives == 0 && fabsf(total - 1) < 0.05f) || p->class_count == 1;
  const bool softmax = p->softmax == SOFTMAX_ON || (p->softmax == SOFTMAX_AUTO && !probabilities);

  int kept = 0;
  // A NaN or an infinite maximum has made the sum NaN.
  ROLLED while (exponentials > 0 && kept < p->top && current.index >= 0) {
    const Ranked entry = {current.index,
                          softmax ? expf(current.score - highest) / exponentials : current.score};
    if (kept && !(entry.score > p->threshold)) break;
    if (lane == 0) best[kept] = entry;
    kept++;
    current = next_class(p, start, lane, current);
  }
  ROLLED for (int i = kept + lane; i < p->top; i += ROW_LANES) best[i] = none;
}
