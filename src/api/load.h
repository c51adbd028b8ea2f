/* From the bytes of an engine's file to an engine. Builds end here too, so that what runs is what is saved.
 */
#pragma once

#include "api/call.h"

/* `file` lives in the call's product, which becomes the engine's arena. */
kiln_engine *engine_load(ApiCall *call, Bytes file, const char *device);
