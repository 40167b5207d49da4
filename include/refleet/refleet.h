// The whole public interface.
#pragma once

#include <refleet/budget.h>                 // IWYU pragma: export
#include <refleet/compile.h>                // IWYU pragma: export
#include <refleet/distributed_optimizer.h>  // IWYU pragma: export
#include <refleet/errors.h>                 // IWYU pragma: export
#include <refleet/group.h>                  // IWYU pragma: export
#include <refleet/memory_budget.h>          // IWYU pragma: export
#include <refleet/optimizers.h>             // IWYU pragma: export
#include <refleet/options.h>                // IWYU pragma: export
#include <refleet/recompute.h>              // IWYU pragma: export
#include <refleet/report.h>                 // IWYU pragma: export
#include <refleet/rng_tracker.h>            // IWYU pragma: export
#include <refleet/save.h>                   // IWYU pragma: export
#include <refleet/strategy.h>               // IWYU pragma: export
