// Attention over keys and values.
#include "gpu/units/rows.h"
#include "signatures/attention.h"
#include "common/kv_rows.h"
#include "common/attention.h"
#include "gpu/attention.hip"
#ifdef HAS_MATRIX_TILES
#include "gpu/panel.h"
#include "gpu/attention_tiles.hip"
#include "gpu/attention_wide.hip"
#include "gpu/attention_step.hip"
#include "gpu/widen_cache.hip"
#endif
