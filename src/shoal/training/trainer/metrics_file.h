#pragma once

#include "shoal/core/file.h"

// Keeps metrics.jsonl consistent when a run is overwritten or resumed. Runs have the numbers that
// checkpoint::CheckpointManager gives them.
namespace shoal::trainer {

inline constexpr const char* kMetricsFile = "metrics.jsonl";

// Whether the folder has a metrics file that is not empty.
bool has_metrics(const fs::path& output);

// Throws an InputError if another program wrote the file.
void require_own_metrics(const fs::path& output);

// A new run writes to the usual name, so the earlier run's file is hidden for as long as that run can still
// be resumed.
void set_metrics_aside(const fs::path& output, int64_t earlier_run);
void forget_earlier_metrics(const fs::path& output);

// Restores the run's own file and drops the lines after `steps_done`, since those steps will be taken again.
void rewind_metrics(const fs::path& output, int64_t run, int64_t steps_done);

}  // namespace shoal::trainer
