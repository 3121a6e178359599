#pragma once

#include <map>
#include <optional>
#include <vector>

#include "shoal/inference/drafter.h"
#include "shoal/inference/reply.h"
#include "shoal/inference/scheduler.h"

namespace shoal::inference {

struct Event {
  RequestId request;
  Output output;
  std::optional<std::string> failure;  // If set, there is no output: this request alone has failed.
};

struct Statistics {
  double load_seconds = 0;
  int64_t prompt_tokens = 0;  // Excludes prefix-cache hits, and includes recomputation.
  double prompt_seconds = 0;  // Of the steps that had any prompt token.
  int64_t decode_tokens = 0;  // These two cover the steps that only decoded.
  double decode_seconds = 0;
  int64_t generated_tokens = 0;
  int64_t passes = 0;
  int64_t preemptions = 0;
  int64_t shared_tokens = 0;
  int64_t drafted_tokens = 0;  // Those that a pass has verified.
  int64_t accepted_tokens = 0;
  int64_t weight_bytes = 0;      // These two are of the largest rank, and include a draft model's.
  int64_t peak_cache_bytes = 0;  // In use.
};

// What the engine holds now.
struct Occupancy {
  int64_t running = 0;
  int64_t waiting = 0;
  double cache_usage = 0;  // See CacheManager::usage.
};

// Generates for many requests at once. They may be added and cancelled between any two steps, and each gets
// the reply that it would get alone. One thread at a time uses it, on rank 0.
class Engine {
 public:
  // The runner must not be loaded yet, and must outlive the engine. Without a tokenizer, replies have no
  // text. The keys of a `generation_config` file override the model's.
  Engine(ModelRunner& runner, const EngineConfig& config, std::optional<text::Tokenizer> tokenizer,
         const std::optional<fs::path>& generation_config);

  // Call it once, before the first step. Requests may be added earlier, so that bad ones are refused before
  // the weights are read.
  void load();

  // Ids count up from 0. A request that can never be served is an InputError, and changes nothing.
  RequestId add(Request request);

  // Throws what add() would. Like context(), it may be called from any thread at any time.
  void check(const Request& request) const;
  const ReplyContext& context(nn::AdapterId adapter = nn::kOwnAdapter) const;

  // Gives one of ModelInfo::adapters its own defaults and tokenizer in place of the model's, as the
  // constructor would. `grammars` must be for that tokenizer. Call it before the first request.
  void add_context(nn::AdapterId adapter, std::optional<text::Tokenizer> tokenizer,
                   grammar::Compiler grammars, const std::optional<fs::path>& generation_config);

  // Frees the request's cache blocks at once. It does nothing for a finished request.
  void cancel(RequestId request);

  bool is_idle() const { return replies_.empty(); }

  // Runs one forward pass, unless idle. Returns an event for each new token, in order. With speculation a
  // request may have several. An event that finishes or fails is that request's last.
  std::vector<Event> step();

  // Throws if another rank has died. step() notices that too.
  void check_ranks() { runner_.check_ranks(); }

  Occupancy occupancy() const;
  const Statistics& statistics() const { return statistics_; }

 private:
  void add_drafts(SchedulerOutput& batch);
  std::vector<Event> read_rows(const SchedulerOutput& batch, const at::Tensor& logits,
                               std::span<const int64_t> indices);
  std::vector<Event> choose_tokens(const SchedulerOutput& batch, const at::Tensor& logits);
  void warn_if_too_long(int64_t length);
  void record_cache();
  void record(const SchedulerOutput& batch, int64_t generated, double seconds);

  ModelRunner& runner_;
  ReplyContext context_;
  std::map<nn::AdapterId, ReplyContext> adapter_contexts_;
  layout::CacheSize cache_size_;
  Scheduler scheduler_;
  std::optional<Drafter> drafter_;
  std::map<RequestId, Reply> replies_;
  bool warned_of_length_ = false;
  Statistics statistics_;
};

}  // namespace shoal::inference
