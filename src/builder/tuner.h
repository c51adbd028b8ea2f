/* Replaces estimates with measurements, wherever there is a choice. */
#pragma once

#include "builder/candidates.h"

/* Checks and times each contested candidate at the bucket's optimum, unless the cache knows its time. One
 * that gives a wrong result is reported and gets an infinite time. */
void tune(Search *search, const DimPool *dims);
