#include "shoal/inference/engine.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <utility>

#include "shoal/core/log.h"
#include "shoal/core/parallel.h"
#include "shoal/core/stopwatch.h"

namespace shoal::inference {

using layout::kBlockTokens;

Engine::Engine(ModelRunner& runner, const EngineConfig& config, std::optional<text::Tokenizer> tokenizer,
               const std::optional<fs::path>& generation_config)
    : runner_(runner),
      context_{.model = runner.info(),
               .defaults = read_model_defaults(runner.info().settings_folder, generation_config,
                                               tokenizer ? tokenizer->end_token() : std::nullopt),
               .tokenizer = std::move(tokenizer),
               .cache_tokens = config.limits.cache.blocks * kBlockTokens},
      cache_size_(config.limits.cache),
      scheduler_(config.limits) {
  statistics_.weight_bytes = runner.info().weight_bytes;
  if (!config.speculation) return;
  drafter_.emplace(*config.speculation, runner.info());
  if (const auto& draft = config.speculation->draft_model)
    statistics_.weight_bytes += draft->info().weight_bytes;
}

void Engine::load() {
  Stopwatch stopwatch;
  runner_.load(cache_size_);
  if (drafter_) drafter_->load();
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
  SchedulerOutput batch = scheduler_.next_batch();
  warn_if_too_long(std::ranges::max(batch.input.lengths));
  // A pass with prompt tokens has no arithmetic to spare for drafts.
  const bool speculates = drafter_ && batch.prompt_tokens == 0;
  if (speculates) add_drafts(batch);
  record_cache();
  const double seconds_before = stopwatch.lap();
  std::vector<Event> events = choose_tokens(batch, runner_.logits(batch.input).contiguous());
  const double seconds = stopwatch.lap();
  if (speculates) {
    const int64_t sequences = std::ssize(batch.input.chunks);
    drafter_->record_pass(sequences, std::ssize(batch.rows), std::ssize(events) - sequences, seconds);
  }
  record(batch, std::ranges::count_if(events, [](const Event& event) { return !event.failure; }),
         seconds_before + seconds);
  return events;
}

void Engine::add_drafts(SchedulerOutput& batch) {
  std::vector<Decoding> sequences;
  sequences.reserve(batch.rows.size());
  for (const Row& row : batch.rows) {
    const Reply& reply = replies_.at(row.request);
    sequences.push_back({row.request, scheduler_.tokens(row.request), reply.tokens_left(),
                         scheduler_.salt(row.request), &reply});
  }
  scheduler_.add_drafts(drafter_->propose(sequences, scheduler_.room_for_drafts(batch)), batch);
}

// Reads the rows in parallel. At most one of a request's may yield a token.
std::vector<Event> Engine::read_rows(const SchedulerOutput& batch, const at::Tensor& logits,
                                     std::span<const int64_t> indices) {
  const int64_t vocabulary_size = context_.model.vocabulary_size;
  std::vector<Event> events(indices.size());
  parallel_for(std::ssize(indices), [&](int64_t i) {
    const Row& row = batch.rows[indices[i]];
    const std::span values(logits.const_data_ptr<float>() + indices[i] * vocabulary_size, vocabulary_size);
    Reply& reply = replies_.at(row.request);
    events[i].request = row.request;
    try {
      if (row.yields) {
        events[i].output = reply.next(values, scheduler_.tokens(row.request));
        events[i].output.cached_tokens = scheduler_.shared_tokens(row.request);
      } else {
        reply.score_prompt(values, scheduler_.tokens(row.request), row.position);
      }
    } catch (const Error& error) {
      events[i].failure = error.what();
    }
  });
  return events;
}

// A reply chooses its tokens one by one, just as without a draft. While they equal the drafted ones, the next
// row holds the logits that the next pass would have given.
std::vector<Event> Engine::choose_tokens(const SchedulerOutput& batch, const at::Tensor& logits) {
  std::vector<int64_t> scored, due;
  for (int64_t index = 0; index < std::ssize(batch.rows); ++index) {
    if (!batch.rows[index].yields) {
      scored.push_back(index);
    } else if (due.empty() || batch.rows[due.back()].request != batch.rows[index].request) {
      due.push_back(index);
    }
  }
  // A prompt's log-probabilities are returned with its first output, so they are computed first.
  std::vector<Event> events;
  for (Event& event : read_rows(batch, logits, scored)) {
    if (!event.failure || !replies_.contains(event.request)) continue;
    cancel(event.request);
    events.push_back(std::move(event));
  }
  std::erase_if(due, [&](int64_t index) { return !replies_.contains(batch.rows[index].request); });

  while (!due.empty()) {
    const std::vector<int64_t> rows = std::exchange(due, {});
    std::vector<Event> chosen = read_rows(batch, logits, rows);
    for (size_t i = 0; i < rows.size(); ++i) {
      const auto& [request, output, failure] = events.emplace_back(std::move(chosen[i]));
      warn_if_too_long(batch.rows[rows[i]].position + 1);
      if (output.finish || failure) {
        cancel(request);
      } else if (scheduler_.extend(request, output.token)) {
        due.push_back(rows[i] + 1);
      }
    }
    statistics_.accepted_tokens += std::ssize(due);
  }
  return events;
}

void Engine::warn_if_too_long(int64_t length) {
  const int64_t positions = context_.model.max_positions;
  if (length > positions && !std::exchange(warned_of_length_, true)) {
    log_warning("a sequence is longer than the ", positions, " tokens that the model was made for");
  }
}

void Engine::record_cache() {
  const int64_t bytes =
      context_.model.bytes_of(scheduler_.cache_in_use()) + (drafter_ ? drafter_->cache_bytes() : 0);
  statistics_.peak_cache_bytes = std::max(statistics_.peak_cache_bytes, bytes);
}

void Engine::record(const SchedulerOutput& batch, int64_t generated, double seconds) {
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
  statistics_.drafted_tokens += batch.drafted_tokens;
}

}  // namespace shoal::inference
