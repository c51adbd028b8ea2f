/* A plan as sections of an engine file. The same plan gives the same bytes. */
#pragma once

#include "plan/codec.h"
#include "plan/plan.h"

#define PLAN_SECTION "PLAN"

void plan_write(Codec *codec, const Plan *plan);

/* The plan has a pool of Dims of its own, and has been verified. */
const Plan *plan_read(Codec *codec);
