#include "shoal/frontends/serve/metrics.h"

#include <algorithm>
#include <iomanip>

#include "shoal/core/error.h"

namespace shoal::serve {
namespace {

// These are in the order of their enumerations.
constexpr std::array kFinishReasons = {"stop", "length", "abandoned", "error"};
constexpr std::array<std::pair<const char*, const char*>, 3> kLatencies = {{
    {"time_to_first_token_seconds", "From a request's arrival to a sequence's first token"},
    {"inter_token_latency_seconds", "From one token of a sequence to the next"},
    {"e2e_request_latency_seconds", "From a request's arrival to a sequence's last token"},
}};

std::string heading(std::string_view name, std::string_view type, std::string_view help) {
  return concat("# HELP shoal_", name, " ", help, "\n# TYPE shoal_", name, " ", type, "\n");
}

template <typename Number>
std::string sample(std::string_view name, Number value) {
  return concat("shoal_", name, " ", std::setprecision(15), value, "\n");
}

template <typename Number>
std::string single(std::string_view name, Number value, std::string_view help) {
  return heading(name, name.ends_with("_total") ? "counter" : "gauge", help) + sample(name, value);
}

}  // namespace

void Metrics::record_engine(const inference::Occupancy& occupancy, const inference::Statistics& statistics) {
  const std::scoped_lock lock(mutex_);
  occupancy_ = occupancy;
  statistics_ = statistics;
}

void Metrics::record_prompt(int64_t tokens) {
  const std::scoped_lock lock(mutex_);
  prompt_tokens_ += tokens;
}

void Metrics::record_latency(Latency latency, double seconds) {
  const std::scoped_lock lock(mutex_);
  Histogram& histogram = latencies_[static_cast<size_t>(latency)];
  ++histogram.counts[std::ranges::lower_bound(kBounds, seconds) - kBounds.begin()];
  histogram.sum += seconds;
}

void Metrics::record_finish(FinishReason reason) {
  const std::scoped_lock lock(mutex_);
  ++finished_[static_cast<size_t>(reason)];
}

void Metrics::record_response(int status) {
  const std::scoped_lock lock(mutex_);
  ++responses_[status];
}

std::string Metrics::Histogram::samples(std::string_view name) const {
  std::string text;
  int64_t total = 0;
  for (size_t bucket = 0; bucket < counts.size(); ++bucket) {
    const std::string bound = bucket < kBounds.size() ? concat(kBounds[bucket]) : "+Inf";
    text += sample(concat(name, "_bucket{le=\"", bound, "\"}"), total += counts[bucket]);
  }
  return text + sample(concat(name, "_sum"), sum) + sample(concat(name, "_count"), total);
}

std::string Metrics::text(int64_t queued) const {
  const std::scoped_lock lock(mutex_);
  const int64_t waiting = std::max<int64_t>(queued - occupancy_.running, 0);
  std::string text =
      single("num_requests_running", occupancy_.running, "Sequences that hold cache") +
      single("num_requests_waiting", waiting, "Sequences that wait to start, or to go on") +
      single("kv_cache_usage_perc", occupancy_.cache_usage, "The share of the KV cache in use, from 0 to 1") +
      single("kv_cache_capacity_tokens", cache_tokens_, "The size of the KV cache") +
      single("prompt_tokens_total", prompt_tokens_, "In the prompts of accepted sequences") +
      single("prefix_cache_hits_total", statistics_.shared_tokens, "Prompt tokens found in the cache") +
      single("generation_tokens_total", statistics_.generated_tokens, "Tokens generated") +
      single("drafted_tokens_total", statistics_.drafted_tokens, "Drafted tokens that were verified") +
      single("accepted_tokens_total", statistics_.accepted_tokens, "Drafted tokens that were right") +
      single("num_preemptions_total", statistics_.preemptions, "Times that a sequence gave up its cache");

  text += heading("sequences_finished_total", "counter", "Sequences that have ended");
  for (size_t index = 0; index < finished_.size(); ++index) {
    text +=
        sample(concat("sequences_finished_total{reason=\"", kFinishReasons[index], "\"}"), finished_[index]);
  }
  text += heading("http_responses_total", "counter", "Responses begun, on any route");
  for (const auto& [status, count] : responses_) {
    text += sample(concat("http_responses_total{status=\"", status, "\"}"), count);
  }
  for (size_t index = 0; index < latencies_.size(); ++index) {
    const auto& [name, help] = kLatencies[index];
    text += heading(name, "histogram", help) + latencies_[index].samples(name);
  }
  return text;
}

}  // namespace shoal::serve
