#include "shoal/infer/engine.h"

#include <algorithm>
#include <utility>

#include "shoal/base/log.h"
#include "shoal/base/parallel.h"
#include "shoal/base/stopwatch.h"

namespace shoal::infer {

using layout::kBlockTokens;

Engine::Engine(model::Predictor& predictor, const Limits& limits, std::optional<text::Tokenizer> tokenizer)
    : predictor_(predictor),
      context_{.model = predictor.facts(),
               .defaults = read_model_defaults(predictor.facts().folder),
               .tokenizer = std::move(tokenizer),
               .cache_tokens = limits.cache_blocks * kBlockTokens},
      scheduler_(limits) {}

void Engine::load() {
  Stopwatch stopwatch;
  predictor_.load(context_.cache_tokens / kBlockTokens);
  statistics_.load_seconds = stopwatch.lap();
}

RequestId Engine::add(Request request) {
  Reply reply(request, context_);
  const RequestId id = scheduler_.add(std::move(request.prompt));
  replies_.emplace(id, std::move(reply));
  return id;
}

void Engine::cancel(RequestId request) {
  if (replies_.erase(request) > 0) scheduler_.remove(request);
}

std::vector<Event> Engine::step() {
  if (is_idle()) return {};
  Stopwatch stopwatch;
  const Batch batch = scheduler_.next_batch();
  const int64_t positions = context_.model.max_positions;
  if (std::ranges::max(batch.pass.lengths) > positions && !std::exchange(warned_of_length_, true)) {
    log_warning("a sequence is longer than the ", positions, " tokens that the model was made for");
  }
  std::vector<Event> events = choose_tokens(batch, predictor_.logits(batch.pass).contiguous());
  record(batch, stopwatch.lap());
  for (const auto& [request, output] : events) {
    if (output.finish) {
      cancel(request);
    } else {
      scheduler_.extend(request, output.token);
    }
  }
  return events;
}

std::vector<Event> Engine::choose_tokens(const Batch& batch, const at::Tensor& logits) {
  const int64_t vocabulary_size = context_.model.vocabulary_size;
  std::vector<Event> events(batch.yielding.size());
  parallel_for(std::ssize(events), [&](int64_t row) {
    const RequestId request = batch.yielding[row];
    const std::span<const float> values(logits.const_data_ptr<float>() + row * vocabulary_size,
                                        vocabulary_size);
    events[row] = {request, replies_.at(request).next(values, scheduler_.tokens(request))};
  });
  return events;
}

void Engine::record(const Batch& batch, double seconds) {
  if (batch.prompt_tokens > 0) {
    statistics_.prompt_tokens += batch.prompt_tokens;
    statistics_.prompt_seconds += seconds;
  } else {
    statistics_.decode_tokens += std::ssize(batch.yielding);
    statistics_.decode_seconds += seconds;
  }
  statistics_.generated_tokens += std::ssize(batch.yielding);
  statistics_.passes += 1;
  statistics_.preemptions += batch.preemptions;
  statistics_.shared_tokens += batch.shared_tokens;
  const int64_t cache_bytes =
      scheduler_.blocks_in_use() * kBlockTokens * context_.model.cache_bytes_per_token;
  statistics_.peak_cache_bytes = std::max(statistics_.peak_cache_bytes, cache_bytes);
}

}  // namespace shoal::infer
