#pragma once

#include "shoal/core/file.h"

// The life of metrics.jsonl from one run to the next. A run is known by its number in
// checkpoint::CheckpointManager.
namespace shoal::trainer {

inline constexpr const char* kMetricsFile = "metrics.jsonl";

// Whether the folder has one with anything in it.
bool has_metrics(const fs::path& output);

// An InputError if another program wrote it.
void require_own_metrics(const fs::path& output);

// A new run writes to the usual name, so the earlier one's file is hidden for as long as that may be resumed.
void set_metrics_aside(const fs::path& output, int64_t earlier_run);
void forget_earlier_metrics(const fs::path& output);

// Takes back the run's own file, without the lines after `steps_done`, since those steps will be taken again.
void rewind_metrics(const fs::path& output, int64_t run, int64_t steps_done);

}  // namespace shoal::trainer
