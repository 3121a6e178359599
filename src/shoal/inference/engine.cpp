#include "shoal/inference/engine.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <utility>

#include "shoal/core/log.h"
#include "shoal/core/parallel.h"
#include "shoal/core/stopwatch.h"

namespace shoal::inference {
namespace {

using layout::kBlockTokens;

// Keeps one event for each request: its first failure, or else its output. A request's rows are adjacent.
std::vector<Event> one_for_each_request(const SchedulerOutput& batch, std::vector<Event> events) {
  std::vector<Event> kept;
  for (size_t index = 0; index < events.size(); ++index) {
    if (!kept.empty() && kept.back().request == events[index].request) continue;
    if (batch.rows[index].yields || events[index].failure) kept.push_back(std::move(events[index]));
  }
  return kept;
}

}  // namespace

Engine::Engine(ModelRunner& runner, const Limits& limits, std::optional<text::Tokenizer> tokenizer,
               const std::optional<fs::path>& generation_config)
    : runner_(runner),
      context_{.model = runner.info(),
               .defaults = read_model_defaults(runner.info().settings_folder, generation_config,
                                               tokenizer ? tokenizer->end_token() : std::nullopt),
               .tokenizer = std::move(tokenizer),
               .cache_tokens = limits.cache.blocks * kBlockTokens},
      cache_size_(limits.cache),
      scheduler_(limits) {}

void Engine::load() {
  Stopwatch stopwatch;
  runner_.load(cache_size_);
  statistics_.load_seconds = stopwatch.lap();
}

RequestId Engine::add(Request request) {
  runner_.check_adapter(request.adapter);
  Reply reply(request, context(request.adapter));
  const RequestId id =
      scheduler_.add(std::move(request.prompt), request.options.prompt_logprobs.value_or(false),
                     std::move(request.cache_salt), request.adapter);
  replies_.emplace(id, std::move(reply));
  return id;
}

void Engine::check(const Request& request) const {
  runner_.check_adapter(request.adapter);
  static_cast<void>(Reply(request, context(request.adapter)));
}

const ReplyContext& Engine::context(nn::AdapterId adapter) const {
  const auto own = adapter_contexts_.find(adapter);
  return own == adapter_contexts_.end() ? context_ : own->second;
}

void Engine::add_context(nn::AdapterId adapter, std::optional<text::Tokenizer> tokenizer,
                         grammar::Compiler grammars, const std::optional<fs::path>& generation_config) {
  ReplyContext& own = adapter_contexts_.emplace(adapter, context_).first->second;
  own.defaults = read_model_defaults(own.model.adapters.at(adapter - 1).settings_folder, generation_config,
                                     tokenizer ? tokenizer->end_token() : std::nullopt);
  own.tokenizer = std::move(tokenizer);
  own.grammars = std::move(grammars);
}

Occupancy Engine::occupancy() const {
  return {scheduler_.running(), scheduler_.waiting(), scheduler_.cache_usage()};
}

void Engine::cancel(RequestId request) {
  if (replies_.erase(request) > 0) scheduler_.remove(request);
}

std::vector<Event> Engine::step() {
  if (is_idle()) return {};
  Stopwatch stopwatch;
  scheduler_.set_weight_version(runner_.weight_version());
  const SchedulerOutput batch = scheduler_.next_batch();
  const int64_t positions = context_.model.max_positions;
  if (std::ranges::max(batch.input.lengths) > positions && !std::exchange(warned_of_length_, true)) {
    log_warning("a sequence is longer than the ", positions, " tokens that the model was made for");
  }
  std::vector<Event> events = choose_tokens(batch, runner_.logits(batch.input).contiguous());
  record(batch, stopwatch.lap());
  for (const auto& [request, output, failure] : events) {
    if (output.finish || failure) {
      cancel(request);
    } else {
      scheduler_.extend(request, output.token);
    }
  }
  return events;
}

std::vector<Event> Engine::choose_tokens(const SchedulerOutput& batch, const at::Tensor& logits) {
  const int64_t vocabulary_size = context_.model.vocabulary_size;
  std::vector<Event> events(batch.rows.size());
  const auto read_row = [&](int64_t index) {
    const Row& row = batch.rows[index];
    const std::span values(logits.const_data_ptr<float>() + index * vocabulary_size, vocabulary_size);
    Reply& reply = replies_.at(row.request);
    events[index].request = row.request;
    try {
      if (row.yields) {
        events[index].output = reply.next(values, scheduler_.tokens(row.request));
      } else {
        reply.score_prompt(values, scheduler_.tokens(row.request), row.position);
      }
    } catch (const Error& error) {
      events[index].failure = error.what();
    }
  };
  // A prompt's log-probabilities are returned with its first output, so they are computed first.
  for (const bool yielding : {false, true}) {
    if (!yielding && batch.scored_rows == 0) continue;
    parallel_for(std::ssize(events), [&](int64_t index) {
      if (batch.rows[index].yields == yielding) read_row(index);
    });
  }
  return one_for_each_request(batch, std::move(events));
}

void Engine::record(const SchedulerOutput& batch, double seconds) {
  const int64_t generated = std::ssize(batch.rows) - batch.scored_rows;
  if (batch.prompt_tokens > 0) {
    statistics_.prompt_tokens += batch.prompt_tokens;
    statistics_.prompt_seconds += seconds;
  } else {
    statistics_.decode_tokens += generated;
    statistics_.decode_seconds += seconds;
  }
  statistics_.generated_tokens += generated;
  statistics_.passes += 1;
  statistics_.preemptions += batch.preemptions;
  statistics_.shared_tokens += batch.shared_tokens;
  const int64_t cache_bytes = context_.model.bytes_of(scheduler_.cache_in_use());
  statistics_.peak_cache_bytes = std::max(statistics_.peak_cache_bytes, cache_bytes);
}

}  // namespace shoal::inference
