/* Tries candidates on the GPU, on random data, through the launcher that engines run on. */
#pragma once

#include "builder/candidates.h"
#include "builder/rig.h"

/* Draws inputs for `unit_count` units from a place, and runs their references. Resets the rig. */
typedef struct Trial Trial;
Trial *trial_begin(Rig *rig, const Place *place, int unit_count);

/* Whether the candidate writes what the references wrote, within rounding, and nothing else. */
bool trial_agrees(Trial *trial, const Candidate *candidate);

/* The time of one run among dependent ones, with its weights not in the cache, as in a network. */
double trial_seconds(Trial *trial, const Candidate *candidate);
