// Entries to be sorted. Positions break ties, so any sorting network is stable.
#pragma once

struct Entry {
  KEY key;
  int position;
};

FN bool precedes(Entry a, Entry b) { return a.key < b.key || (a.key == b.key && a.position < b.position); }

// An unsigned number that sorts as the value does, with the two zeros equal and NaN last.
template <class T> FN KEY key_of(T value) {
  constexpr KEY SIGN = (KEY)1 << (8 * sizeof(KEY) - 1);
  if constexpr (is_float<T>) {
    const KEY bits = value == 0 ? 0 : bit_cast<KEY>(value);
    return value != value ? ~(KEY)0 : bits & SIGN ? ~bits : bits | SIGN;
  } else
    return (KEY)value ^ (is_signed<T> ? SIGN : 0);
}
