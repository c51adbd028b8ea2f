/* Preprocessing as text, and the checks on it. */
#pragma once

#include "base/status.h"
#include "kiln_image.h"

/* As kiln_preprocessing_parse. */
void preprocessing_parse(const char *text, kiln_preprocessing *preprocessing);
void preprocessing_check(const kiln_preprocessing *preprocessing);
