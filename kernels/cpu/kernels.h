// Every CPU kernel, as a template. ds4run/backends/sources.py adds the formats and entry points.
#pragma once
#include "base.h"
#include "cpu/platform.h"

#include "signatures.h"
#include "scalar.h"
#include "activations.h"
#include "decisions.h"
#include "kv_rows.h"
#include "heads.h"
#include "history.h"
#include "delta_rule.h"
#include "gating.h"
#include "mixing.h"
#include "formats/format.h"
#include "cpu/simd.h"
#include "cpu/pool.h"
#include "cpu/handover.h"

#include "cpu/rows.h"
#include "cpu/dot.h"
#ifdef HAS_STRIPS
#include "cpu/strip_dot.h"
#endif
#include "cpu/matvec.h"
#include "cpu/matmul.h"
#include "cpu/attention.h"
#include "cpu/latent.h"
#include "cpu/delta.h"
#include "cpu/gates.h"
#include "cpu/streams.h"
#include "cpu/routing.h"
#include "cpu/sampling.h"
