#include "shoal/training/trainer/reporter.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>

#include "shoal/core/log.h"
#include "shoal/core/strings.h"
#include "shoal/training/report/charts.h"
#include "shoal/training/trainer/metrics_file.h"
#include "shoal/training/trainer/saved_settings.h"

namespace shoal::trainer {
namespace {

std::array<std::pair<const char*, double>, 5> by_name(const engine::PhaseSeconds& phases) {
  return {{{"data", phases.data},
           {"forward", phases.forward},
           {"backward", phases.backward},
           {"communication", phases.communication},
           {"optimizer", phases.optimizer}}};
}

// A skipped step's gradient norm is infinite or NaN, and is not reported.
std::optional<double> applied_norm(const StepReport& step) {
  return step.update.applied ? step.update.gradient_norm : std::nullopt;
}

std::string figure(std::optional<double> value) {
  return value ? concat(std::fixed, std::setprecision(4), *value) : "-";
}

// Returns text such as "  reward accuracy 0.7500" for each of the leading metrics that `fields` has.
std::string describe_headlines(const Json& fields, std::string_view prefix) {
  std::string text;
  for (const auto& [field, label] : report::kHeadlineMetrics) {
    const Json value = fields.value(concat(prefix, field), Json());
    if (value.is_number()) text += concat("  ", label, " ", figure(value.get<double>()));
  }
  return text;
}

}  // namespace

std::string in_seconds(double seconds) { return concat(std::fixed, std::setprecision(2), seconds, " s"); }

std::string describe_evaluation(const Json& fields) {
  if (!fields.contains("eval_loss")) return "eval " + describe_headlines(fields, "eval_").substr(2);
  std::string text = "eval loss " + figure(fields.at("eval_loss").get<double>());
  if (fields.contains("eval_perplexity")) {
    text += concat("  perplexity ", std::setprecision(5), fields["eval_perplexity"].get<double>());
  }
  return text + describe_headlines(fields, "eval_");
}

Reporter::Reporter(const fs::path& output, const config::TrainSettings& settings, int64_t total_steps)
    : settings_(settings),
      total_steps_(total_steps),
      monitors_(settings, output),
      metrics_(output / kMetricsFile) {}

void Reporter::start(report::RunSummary summary) {
  const fs::path metrics = summary.folder / kMetricsFile;
  page_.emplace(std::move(summary), metrics);
}

void Reporter::report(const engine::Progress& progress, const StepReport& step) {
  // This is a plain mean for the first 20 steps, and then an exponential moving average.
  mean_seconds_ +=
      (step.seconds - mean_seconds_) / static_cast<double>(std::min<int64_t>(++steps_timed_, 20));
  const Json line = metrics_line(progress, step);
  Json figures = line;
  figures.erase(report::kSamplesField);
  metrics_.add(figures.dump() + "\n");
  metrics_.flush();
  page_->add_step(line);
  print_progress(progress, step);
  feed_monitors(progress, step);
}

void Reporter::end(const report::Outcome& outcome) {
  if (auto page = std::exchange(page_, std::nullopt)) page->end(outcome);
}

double Reporter::seconds_left(const engine::Progress& progress) const {
  return mean_seconds_ * static_cast<double>(total_steps_ - progress.steps);
}

Json Reporter::metrics_line(const engine::Progress& progress, const StepReport& step) const {
  Json line = {{"step", progress.steps},
               {"loss", or_null(step.loss)},
               {"grad_norm", or_null(applied_norm(step))},
               {"clipped_grad_norm", step.update.applied ? Json(*step.update.clipped_norm) : Json()},
               {"lr", step.rates.lr},
               {"tokens", step.tokens},
               {"supervised_tokens", step.supervised_tokens},
               {"seconds", step.seconds},
               {"tokens_per_second", step.tokens_per_second()},
               {"seconds_left", seconds_left(progress)},
               {"skipped", !step.update.applied},
               {"peak_memory_bytes", step.peak_memory_bytes}};
  if (settings_.optimizer.kind == config::OptimizerKind::Muon) line["muon_lr"] = step.rates.muon_lr;
  if (settings_.dtype == DType::Fp16) line["loss_scale"] = step.update.loss_scale;
  if (step.peak_device_bytes) line["peak_device_bytes"] = *step.peak_device_bytes;
  if (step.speculation_kept) line["speculation_kept"] = *step.speculation_kept;
  line.update(step.metrics);
  for (const auto& [name, value] : step.initial_evaluation.items()) {
    if (name != "eval_perplexity") line["initial_" + name] = value;
  }
  line.update(step.evaluation);
  if (settings_.wall_clock_breakdown) {
    for (const auto& [name, seconds] : by_name(step.phases)) line[concat(name, "_seconds")] = seconds;
    line["sent_bytes"] = step.sent_bytes;
    if (const std::optional<swap::Traffic>& disk = step.disk) {
      line.update({{"disk_read_bytes", disk->read_bytes},
                   {"disk_written_bytes", disk->written_bytes},
                   {"disk_seconds", disk->seconds}});
    }
  }
  return line;
}

void Reporter::print_progress(const engine::Progress& progress, const StepReport& step) {
  seconds_since_print_ += step.seconds;
  // Stock configs print every 2,000 steps, which on a CPU would be hours of silence.
  const bool due = settings_.steps_per_print == 0
                       ? seconds_since_print_ >= 1
                       : progress.steps % settings_.steps_per_print == 0 || seconds_since_print_ >= 60;
  if (!due && steps_timed_ > 1 && progress.steps < total_steps_ && step.evaluation.empty()) return;
  seconds_since_print_ = 0;

  const std::optional<double> norm = applied_norm(step);
  std::string line = concat("step ", progress.steps, "/", total_steps_, "  loss ", figure(step.loss),
                            describe_headlines(step.metrics, ""), "  grad norm ", figure(norm),
                            step.update.clipped_norm < norm ? concat(" (clipped to ", std::setprecision(4),
                                                                     *step.update.clipped_norm, ")")
                                                            : "",
                            "  lr ", std::scientific, std::setprecision(2), step.rates.lr, "  ",
                            std::llround(step.tokens_per_second()), " tokens/s  memory ",
                            format_bytes(step.peak_device_bytes.value_or(step.peak_memory_bytes)), "  ",
                            format_duration(seconds_left(progress)), " left");
  if (!step.evaluation.empty()) line += "  " + describe_evaluation(step.evaluation);
  if (settings_.wall_clock_breakdown) {
    line += "\n";
    for (const auto& [name, seconds] : by_name(step.phases)) {
      line += concat("  ", name, " ", std::llround(1e3 * seconds), " ms");
    }
    if (step.disk) {
      line += concat("  disk, within those, ", std::llround(1e3 * step.disk->seconds), " ms");
    }
  }
  log_line(line);
}

void Reporter::feed_monitors(const engine::Progress& progress, const StepReport& step) {
  const auto record = [&](std::string_view tag, std::optional<double> value) {
    if (value) monitors_.record(concat("Train/Samples/", tag), *value, progress.samples);
  };
  const auto record_fields = [&](const Json& fields, int64_t samples) {
    for (const auto& [name, value] : fields.items()) {
      if (!value.is_number() || name == "eval_perplexity") continue;
      monitors_.record("Train/Samples/" + name, value.get<double>(), samples);
    }
  };
  record_fields(step.initial_evaluation, 0);
  record("train_loss", step.loss);
  record("lr", step.rates.lr);
  record("grad_norm", applied_norm(step));
  record_fields(step.metrics, progress.samples);
  record_fields(step.evaluation, progress.samples);
  record("tokens_per_second", step.tokens_per_second());
  record("seconds_left", seconds_left(progress));
  record("peak_memory_bytes", step.peak_memory_bytes);
  record("peak_device_bytes", step.peak_device_bytes);
  if (settings_.dtype == DType::Fp16) record("loss_scale", step.update.loss_scale);
  if (settings_.wall_clock_breakdown) {
    for (const auto& [name, seconds] : by_name(step.phases)) {
      record(concat("elapsed_time_ms_", name), 1e3 * seconds);
    }
  }
  monitors_.flush();
}

}  // namespace shoal::trainer
