#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>

#include "shoal/inference/engine.h"

namespace shoal::serve {

// The thread-safe counters behind /metrics. They take no strings, so a client's text cannot become a label.
class Metrics {
 public:
  enum class FinishReason { Stop, Length, Abandoned, Error };
  enum class Latency { FirstToken, NextToken, WholeReply };

  explicit Metrics(int64_t cache_tokens) : cache_tokens_(cache_tokens) {}

  void record_engine(const inference::Occupancy& occupancy, const inference::Statistics& statistics);
  void record_prompt(int64_t tokens);
  void record_latency(Latency latency, double seconds);
  void record_finish(FinishReason reason);
  void record_response(int status);

  // Returns Prometheus' text format. `queued` counts the sequences that are accepted and unfinished.
  std::string text(int64_t queued) const;

 private:
  static constexpr std::array kBounds = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1,   0.25,  0.5,
                                         1.0,   2.5,    5.0,   10.0, 25.0,  50.0, 100.0, 250.0, 1000.0};

  struct Histogram {
    std::array<int64_t, kBounds.size() + 1> counts{};  // Not cumulative.
    double sum = 0;

    std::string samples(std::string_view name) const;
  };

  const int64_t cache_tokens_;
  mutable std::mutex mutex_;
  inference::Occupancy occupancy_;
  inference::Statistics statistics_;
  int64_t prompt_tokens_ = 0;
  std::array<Histogram, 3> latencies_;
  std::array<int64_t, 4> finished_{};
  std::map<int, int64_t> responses_;
};

}  // namespace shoal::serve
