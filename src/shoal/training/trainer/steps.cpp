#include "shoal/training/trainer/steps.h"

#include "shoal/core/log.h"
#include "shoal/training/trainer/saved_settings.h"
#include "shoal/training/zero/zero_optimizer.h"

namespace shoal::trainer {
namespace {

constexpr const char* kRowsPerStep = "rows_per_step";
constexpr const char* kTokensPerStep = "tokens_per_step";

// With --batch-tokens, counting the steps takes a pass over the rows of every epoch. This bounds those passes
// after the first.
constexpr int64_t kMostRowsToCount = 200'000'000;

std::string describe_step_size(int64_t size, bool in_tokens) {
  return in_tokens ? concat("up to ", size, " tokens") : concat(size, " rows");
}

}  // namespace

Steps::Steps(const TrainOptions& options, const config::TrainSettings& settings, const data::Dataset& data,
             int ranks)
    : options_(options),
      settings_(settings),
      data_(data),
      size_(settings.batch_tokens.value_or(settings.micro_batch * settings.grad_accum * ranks /
                                           settings.tensor_parallel)),
      order_(make_order()) {
  if (!settings.batch_tokens) return;
  const int64_t longest = data.longest_row();
  // --seq-len limits the prompt with each reply of a pair, and a step counts both replies.
  const int64_t fitting_seq_len = data.objective() == data::ObjectiveKind::Dpo ? (size_ + 1) / 2 : size_;
  require(longest <= size_, "--batch-tokens is ", size_, ", but the longest row has ", longest,
          " tokens, and a step takes whole rows; give --batch-tokens ", longest, " or more, or --seq-len ",
          fitting_seq_len, " with --long-rows to say what happens to longer rows");
  const int64_t most_epochs = 1 + kMostRowsToCount / data.size();
  require(options.steps || options.epochs <= most_epochs, "--epochs is ", options.epochs,
          ", but with --batch-tokens the steps of at most ", most_epochs,
          " epochs of this data can be counted in advance; give the length as --steps");
}

data::BatchOrder Steps::make_order() const {
  data::BatchOrder::RowSize tokens;
  if (settings_.batch_tokens) tokens = [&data = data_](int64_t row) { return data.tokens(row); };
  // As in TRL, KTO shuffles once. Every epoch then has the same mismatched pairs for the reference to score.
  const bool reshuffles = options_.rows.objective != data::ObjectiveKind::Kto;
  return {data_.size(), size_, options_.shuffle ? std::optional(options_.model.seed) : std::nullopt, tokens,
          reshuffles};
}

void Steps::resume(const Json& state) {
  const int64_t epoch = state.at("progress").at("epoch"), row = state.at("progress").at("row");
  position_ = {epoch + row / data_.size(), row % data_.size()};  // An imported checkpoint counts only rows.

  const Json& saved = state.at("batch");
  const bool had_tokens = saved.contains(kTokensPerStep), has_tokens = settings_.batch_tokens.has_value();
  const int64_t saved_size = saved.at(had_tokens ? kTokensPerStep : kRowsPerStep);
  if (had_tokens == has_tokens && saved_size == size_) return;
  if (!had_tokens && !has_tokens && !settings_.global_batch_given &&
      saved.at("micro_batch") == settings_.micro_batch && saved.at("grad_accum") == settings_.grad_accum) {
    log_info("Only the rank count has changed, so accumulation adjusts to keep ", saved_size, " rows a step");
    size_ = saved_size;
    order_ = make_order();
    return;
  }
  if (!settings_.batch_given) refuse_forgotten_batch(state["settings"], options_);
  log_warning("the batch has changed since the checkpoint, from ",
              had_tokens || has_tokens ? describe_step_size(saved_size, had_tokens) : concat(saved_size),
              " to ", describe(), " a step");
}

std::vector<std::vector<int64_t>> Steps::upcoming(int64_t steps) {
  const int64_t end_epoch = position_.epoch + (at_epoch_end() ? 1 : 2);
  std::vector<std::vector<int64_t>> batches;
  for (auto position = position_; std::ssize(batches) < steps && position.epoch < end_epoch;) {
    batches.push_back(order_.next(position));
  }
  return batches;
}

int64_t Steps::per_epoch() {
  return settings_.batch_tokens ? zero::kUnevenEpochs : order_.count_steps({}, 1);
}

int64_t Steps::count_total(int64_t taken) {
  return options_.steps ? *options_.steps : taken + order_.count_steps(position_, options_.epochs);
}

// The last step is saved too, unless the run has no checkpoint at all.
int64_t Steps::count_saves(int64_t taken, int64_t total) {
  const Interval& every = options_.save_every;
  if (total <= taken || !(every.is_given() || options_.resume)) return 0;
  if (every.steps) return 1 + (total - 1) / *every.steps - taken / *every.steps;
  if (!every.each_epoch) return 1;
  return options_.steps ? order_.count_epochs(position_, total - taken) : options_.epochs - position_.epoch;
}

std::string Steps::describe(int64_t steps) const {
  return describe_step_size(steps * size_, settings_.batch_tokens.has_value());
}

Json Steps::batch() const {
  if (settings_.batch_tokens) return {{kTokensPerStep, size_}};
  return {
      {kRowsPerStep, size_}, {"micro_batch", settings_.micro_batch}, {"grad_accum", settings_.grad_accum}};
}

}  // namespace shoal::trainer
