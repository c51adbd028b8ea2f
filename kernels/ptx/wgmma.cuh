// Hopper's warpgroup products: a 64 x N tile of FP32 sums gains the product of 64 x 16 and 16 x N halves.
// The size of the accumulator array picks N. A comes from shared memory by descriptor, or from registers.
#pragma once

FN void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FN void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> FN void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of this register across the fence or wait beside it.
FN void pin(float &value) { asm volatile("" : "+f"(value)::"memory"); }
FN void pin(u32 &value) { asm volatile("" : "+r"(value)::"memory"); }

// The instruction lists each of its registers, so the lists are built up eight at a time.
// clang-format off
#define MMA_D16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define MMA_D32 MMA_D16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define MMA_D48 MMA_D32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define MMA_D64 MMA_D48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define MMA_D80 MMA_D64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define MMA_D96 MMA_D80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define MMA_D112 MMA_D96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define MMA_D128 MMA_D112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define MMA_D144 MMA_D128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define MMA_D160 MMA_D144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define MMA_D176 MMA_D160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define MMA_D192 MMA_D176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define MMA_D208 MMA_D192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define MMA_D224 MMA_D208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define MMA_D240 MMA_D224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define MMA_D256 MMA_D240 ",%120,%121,%122,%123,%124,%125,%126,%127"

#define MMA_R(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                 "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define MMA_R16 MMA_R(0)
#define MMA_R32 MMA_R16, MMA_R(8)
#define MMA_R48 MMA_R32, MMA_R(16)
#define MMA_R64 MMA_R48, MMA_R(24)
#define MMA_R80 MMA_R64, MMA_R(32)
#define MMA_R96 MMA_R80, MMA_R(40)
#define MMA_R112 MMA_R96, MMA_R(48)
#define MMA_R128 MMA_R112, MMA_R(56)
#define MMA_R144 MMA_R128, MMA_R(64)
#define MMA_R160 MMA_R144, MMA_R(72)
#define MMA_R176 MMA_R160, MMA_R(80)
#define MMA_R192 MMA_R176, MMA_R(88)
#define MMA_R208 MMA_R192, MMA_R(96)
#define MMA_R224 MMA_R208, MMA_R(104)
#define MMA_R240 MMA_R224, MMA_R(112)
#define MMA_R256 MMA_R240, MMA_R(120)

// Without `accumulate` the product replaces the sums.
#define DEFINE_MMA(N, I0, I1, I2, I3, I4, I5) \
  FN void mma(float (&d)[N / 2], u64 a, u64 b, bool accumulate = true) { \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #I2 ", 0;" \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" MMA_D##N "}, " \
                 "%" #I0 ", %" #I1 ", p, 1, 1, 0, 0; }" \
                 : MMA_R##N : "l"(a), "l"(b), "r"((int)accumulate)); \
  } \
  FN void mma(float (&d)[N / 2], const u32 (&a)[4], u64 b, bool accumulate = true) { \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #I5 ", 0;" \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" MMA_D##N "}, " \
                 "{%" #I0 ", %" #I1 ", %" #I2 ", %" #I3 "}, %" #I4 ", p, 1, 1, 0; }" \
                 : MMA_R##N : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)accumulate)); \
  }

DEFINE_MMA(16, 8, 9, 10, 11, 12, 13)
DEFINE_MMA(32, 16, 17, 18, 19, 20, 21)
DEFINE_MMA(48, 24, 25, 26, 27, 28, 29)
DEFINE_MMA(64, 32, 33, 34, 35, 36, 37)
DEFINE_MMA(80, 40, 41, 42, 43, 44, 45)
DEFINE_MMA(96, 48, 49, 50, 51, 52, 53)
DEFINE_MMA(112, 56, 57, 58, 59, 60, 61)
DEFINE_MMA(128, 64, 65, 66, 67, 68, 69)
DEFINE_MMA(144, 72, 73, 74, 75, 76, 77)
DEFINE_MMA(160, 80, 81, 82, 83, 84, 85)
DEFINE_MMA(176, 88, 89, 90, 91, 92, 93)
DEFINE_MMA(192, 96, 97, 98, 99, 100, 101)
DEFINE_MMA(208, 104, 105, 106, 107, 108, 109)
DEFINE_MMA(224, 112, 113, 114, 115, 116, 117)
DEFINE_MMA(240, 120, 121, 122, 123, 124, 125)
DEFINE_MMA(256, 128, 129, 130, 131, 132, 133)
// clang-format on
