#pragma once

#include <optional>

#include "shoal/training/engine/train_engine.h"
#include "shoal/training/report/run_report.h"
#include "shoal/training/trainer/monitor.h"

namespace shoal::trainer {

// All that is reported about one step.
struct StepReport : engine::StepMetrics {
  double seconds = 0;  // Without evaluation and saving.
  int64_t peak_memory_bytes = 0;
  std::optional<int64_t> peak_device_bytes;
  Json metrics = Json::object();             // From Objective::take_metrics.
  Json evaluation = Json::object();          // Evaluated::fields, if the step was evaluated.
  Json initial_evaluation = Json::object();  // Only in step 1: those from before it.

  double tokens_per_second() const { return static_cast<double>(tokens) / seconds; }
};

// Returns text such as "0.25 s".
std::string in_seconds(double seconds);

// Returns text such as "eval loss 1.6094  perplexity 5".
std::string describe_evaluation(const Json& fields);

// Writes metrics.jsonl, report.html, the progress line and the config's monitors. Only one rank has one.
class Reporter {
 public:
  // Throws if a monitor's folder cannot be made. Later failures to write are only warnings.
  Reporter(const fs::path& output, const config::TrainSettings& settings, int64_t total_steps);

  // Starts report.html. Call it once metrics.jsonl holds only this run's earlier steps.
  void start(report::RunSummary summary);

  void report(const engine::Progress& progress, const StepReport& step);

  // Reports an evaluation that was made before this process's first step.
  void report_evaluation(int64_t step, const Json& fields) { page_->add_evaluation(step, fields); }

  // Writes the last report.html, and the model card if the run has finished. Only the first call counts.
  void end(const report::Outcome& outcome);

  // Call it before saving, so that a checkpoint is never ahead of the metrics on disk.
  void sync() { metrics_.flush(LogFile::Until::OnDisk); }

 private:
  double seconds_left(const engine::Progress& progress) const;
  Json metrics_line(const engine::Progress& progress, const StepReport& step) const;
  void print_progress(const engine::Progress& progress, const StepReport& step);
  void feed_monitors(const engine::Progress& progress, const StepReport& step);

  config::TrainSettings settings_;
  int64_t total_steps_;
  Monitors monitors_;
  LogFile metrics_;
  std::optional<report::RunReport> page_;
  int64_t steps_timed_ = 0;
  double mean_seconds_ = 0;
  double seconds_since_print_ = 0;
};

}  // namespace shoal::trainer
