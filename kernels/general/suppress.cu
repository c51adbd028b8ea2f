// Greedy non-maximum suppression: a block takes a set's BOXES, THREADS at a time. Each thread compares its
// box with those kept so far and with the later ones of the batch; only the choice within a batch is serial.
//
// Generated: load_overlap, load_limit, load_box, is_candidate and store.

constexpr int WORDS = THREADS / 32;

struct alignas(16) Box {
  float corners[4];
};

struct Batch {
  Box boxes[THREADS];
  u32 overlaps[THREADS][WORDS]; // a bit for each later box
  u32 alive[WORDS], kept[WORDS];
};

FN float area(const Box &box) {
  return (box.corners[2] - box.corners[0]) * (box.corners[3] - box.corners[1]);
}

FN bool overlaps(const Box &a, const Box &b, float most) {
  const float height = fminf(a.corners[2], b.corners[2]) - fmaxf(a.corners[0], b.corners[0]);
  const float width = fminf(a.corners[3], b.corners[3]) - fmaxf(a.corners[1], b.corners[1]);
  if (!(height > 0 && width > 0)) return false;
  return height * width / (area(a) + area(b) - height * width) > most;
}

FN int count_bits(u32 bits) {
  int count = 0;
  for (; bits; bits &= bits - 1) count++;
  return count;
}

// Turns `alive` into `kept`, keeping at most `room`.
FN void choose(Batch &batch, i64 room) {
  u32 alive[WORDS];
#pragma unroll
  for (int word = 0; word < WORDS; word++) alive[word] = batch.alive[word];
#pragma unroll
  for (int word = 0; word < WORDS; word++) {
    u32 kept = 0;
    for (int bit = 0; bit < 32 && alive[word] >> bit && room > 0; bit++) {
      if (!(alive[word] >> bit & 1)) continue;
      kept |= 1u << bit;
      room--;
#pragma unroll
      for (int later = word; later < WORDS; later++) alive[later] &= ~batch.overlaps[32 * word + bit][later];
    }
    batch.kept[word] = kept;
  }
}

KERNEL(THREADS, 2) {
  start_next_kernel();
  Batch &batch = *(Batch *)shared_memory();
  Box *kept_boxes = (Box *)KEPT_BOXES + (i64)blockIdx.x * BOXES;
  const int thread = threadIdx.x, own_word = thread / 32, own_bit = thread % 32;
  wait_for_inputs();
  const float most = load_overlap(p);
  const i64 limit = load_limit(p);

  i64 kept_count = 0;
  for (i64 box = thread; box - thread < BOXES; box += THREADS) {
    bool alive = box < BOXES && kept_count < limit && is_candidate(p, blockIdx.x, box);
    Box own = {};
    if (alive) load_box(p, blockIdx.x, box, own.corners);
    for (i64 k = 0; k < kept_count && alive; k++) alive = !overlaps(kept_boxes[k], own, most);
    batch.boxes[thread] = own;
    const u32 votes = ballot(alive);
    if (own_bit == 0) batch.alive[own_word] = votes;
    sync_block();

    for (int word = own_word; word < WORDS && alive; word++) {
      const u32 rivals = batch.alive[word] & (word == own_word ? ~1u << own_bit : ~0u);
      u32 bits = 0;
      for (int bit = 0; bit < 32; bit++)
        if (rivals >> bit & 1) bits |= (u32)overlaps(own, batch.boxes[32 * word + bit], most) << bit;
      batch.overlaps[thread][word] = bits;
    }
    sync_block();
    if (thread == 0) choose(batch, limit - kept_count);
    sync_block();

    const bool kept = batch.kept[own_word] >> own_bit & 1;
    for (int word = 0; word < WORDS; word++) {
      if (word == own_word && kept)
        kept_boxes[kept_count + count_bits(batch.kept[word] & ((1u << own_bit) - 1))] = own;
      kept_count += count_bits(batch.kept[word]);
    }
    if (box < BOXES) store(p, blockIdx.x, box, kept);
    sync_block();
  }
}
