#include "image/tiles.h"

#include "base/integer.h"

#include <stdbool.h>

static int round_down(int size, int multiple) { return size / multiple * multiple; }

static int padded(const TileRule *rule, int image_size) {
  return (int)max_of(round_up(image_size, rule->multiple), rule->smallest);
}

static int step(const TileRule *rule) { return round_down(rule->largest - 2 * rule->overlap, rule->period); }

int tile_widest_overlap(const TileRule *rule) {
  return round_down((rule->largest - (int)max_of(rule->largest / 4, rule->period)) / 2, rule->period);
}

int tile_count(const TileRule *rule, int image_size) {
  return 1 + (int)ceil_div(max_of(padded(rule, image_size) - rule->largest, 0), step(rule));
}

Tile tile_at(const TileRule *rule, int image_size, int index) {
  /* The last tile ends where the image does, so that the model meets the same border as in a whole run. It
   * shrinks to do so, or else moves back; only a fixed size out of phase has to overhang. */
  const int end = padded(rule, image_size), room = end - rule->smallest;
  const bool can_grow = rule->smallest + rule->period <= rule->largest;
  const int latest = can_grow ? round_down(room, rule->period) : (int)round_up(room, rule->period);
  const int regular = index * step(rule), start = (int)min_of(regular, latest);
  const bool last = index == tile_count(rule, image_size) - 1;
  return (Tile){.start = start,
                .size = (int)min_of(max_of(end - start, rule->smallest), rule->largest),
                .keep_from = index ? regular + rule->overlap : 0,
                .keep_to = last ? image_size : (int)min_of(regular + step(rule) + rule->overlap, image_size)};
}
