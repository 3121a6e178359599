#include "shoal/training/objectives/preference.h"

#include <iomanip>

#include "shoal/core/log.h"
#include "shoal/core/progress.h"
#include "shoal/core/stopwatch.h"

namespace shoal::objectives {
namespace {

Pairings matched(std::span<const int64_t> rows) {
  Pairings pairings;
  pairings.reserve(rows.size());
  for (const int64_t row : rows) pairings.push_back({row, row});
  return pairings;
}

// An evaluation goes around all of its rows, since its batches depend on the layout. They are not shuffled,
// so the row just before half of a pair may have the same prompt. TRL avoids that by putting all chosen
// replies before all rejected ones, and this is the row before in that order.
int64_t row_before(const data::Dataset& data, int64_t row) {
  const int64_t distance = data.labelled(row).is_half_of_pair ? 2 : 1;
  return row >= distance ? row - distance : data.size() - 1 - row;
}

int64_t count_pairings(const std::vector<Pairings>& lists) {
  int64_t count = 0;
  for (const Pairings& list : lists) count += std::ssize(list);
  return count;
}

}  // namespace

class Preference::Batch : public engine::MicroBatch {
 public:
  Batch(Preference& owner, const Pairings& step, std::span<const int64_t> positions)
      : owner_(owner), completions_(owner.scorer_.micro_batch(step, positions)) {
    for (const int64_t position : positions) {
      rows_.push_back(step[position].prompt);
      tokens_ += owner.scorer_.data().tokens(rows_.back());
    }
  }

  int64_t count() const override { return std::ssize(rows_); }
  int64_t tokens() const override { return tokens_; }
  int64_t supervised_tokens() const override { return completions_.offsets().back(); }
  void forward() override { completions_.forward(); }

  Loss loss(std::optional<float> gradient_scale) override {
    const std::vector<PerCompletion> log_probs = owner_.scorer_.sums(completions_, completions_.log_probs());
    double sum = 0;
    std::vector<PerCompletion> weights;
    for (size_t i = 0; i < rows_.size(); ++i) {
      const PerCompletion &own = log_probs[i], &reference = owner_.reference_.at({rows_[i], rows_[i]});
      const auto [loss, derivatives] = owner_.loss_->term(
          {rows_[i], own, {own[0] - reference[0], own[1] - reference[1]}, owner_.baseline_}, owner_.sums_);
      sum += loss;
      const double scale = gradient_scale.value_or(1);
      weights.push_back({scale * derivatives[0], scale * derivatives[1]});
    }
    const double balance_weight = owner_.balance_weight_;
    if (!gradient_scale) return {completions_.balance() * balance_weight + sum};
    const Completions::Backward backward = completions_.backward(
        owner_.scorer_.spread(completions_, weights), static_cast<float>(*gradient_scale * balance_weight));
    return {backward.balance * balance_weight + sum, backward.outputs, backward.gradients};
  }

 private:
  Preference& owner_;
  Completions completions_;
  std::vector<int64_t> rows_;
  int64_t tokens_ = 0;
};

Preference::Preference(RowScorer scorer, std::unique_ptr<PreferenceLoss> loss, PreferenceOptions options)
    : scorer_(scorer), loss_(std::move(loss)), options_(std::move(options)), reference_(scorer_) {}

engine::MicroBatches Preference::prepare(std::span<const int64_t> rows, bool training) {
  if (training) start({std::vector(rows.begin(), rows.end())}, /*is_long=*/false);
  const Pairings step = matched(rows);
  engine::MicroBatches batches;
  for (const std::vector<int64_t>& share : scorer_.split(step)) {
    batches.push_back(std::make_unique<Batch>(*this, step, share));
  }
  return batches;
}

void Preference::start_evaluation(const engine::Batches& batches) { start(batches, /*is_long=*/true); }

// Settles all that the rows of a step, or of a whole evaluation, have in common.
void Preference::start(const engine::Batches& batches, bool is_long) {
  if (options_.reference_is_base) complete_reference(batches, is_long);
  sums_ = {};
  double rows = 0, scored_tokens = 0, log_ratios = 0;
  std::vector<Pairings> lists;
  for (const std::vector<int64_t>& batch : batches) {
    rows += static_cast<double>(batch.size());
    for (const int64_t row : batch)
      scored_tokens += static_cast<double>(scorer_.data().supervised_tokens(row));
    lists.push_back(mismatched(batch));
  }
  // The engine divides by the rows, but the load-balancing loss is a mean over the tokens, as in SFT.
  balance_weight_ = rows / scored_tokens;
  score(lists, /*uses_adapter=*/true, is_long ? "scoring mismatched rows" : nullptr,
        [&](const Pairings& pairings, std::span<const PerCompletion> log_probs) {
          for (size_t i = 0; i < pairings.size(); ++i)
            log_ratios += log_probs[i][0] - reference_.at(pairings[i])[0];
        });
  baseline_ = std::max(log_ratios / rows, 0.0);
}

// As in TRL, each prompt gets the completion of the row before it, and the first gets the last one's.
Pairings Preference::mismatched(std::span<const int64_t> rows) const {
  Pairings pairings;
  if (!loss_->has_baseline()) return pairings;
  int64_t previous = rows.back();
  pairings.reserve(rows.size());
  for (const int64_t row : rows) {
    pairings.push_back({row, options_.is_evaluation ? row_before(scorer_.data(), row) : previous});
    previous = row;
  }
  return pairings;
}

// The reference takes its rows in the micro-batches that the model will, so that it rounds as the model does
// and the log-ratios start at 0.
std::vector<Pairings> Preference::missing_from_reference(const engine::Batches& batches) const {
  std::vector<Pairings> lists;
  for (const std::vector<int64_t>& batch : batches) {
    lists.push_back(matched(batch));
    lists.push_back(mismatched(batch));
  }
  return reference_.missing(std::move(lists));
}

// With an `activity` to show, the work may be long, so it also obeys a stop signal.
void Preference::score(const std::vector<Pairings>& lists, bool uses_adapter, const char* activity,
                       const OnScores& use) const {
  std::optional<Progress> progress;
  int64_t done = 0;
  RowScorer::Observer observe;
  if (activity != nullptr) {
    if (scorer_.engine().model().world().rank() == 0)
      progress.emplace(activity, 0, count_pairings(lists), "", "rows");
    observe = [&](int64_t more) {
      done += more;
      if (progress) progress->update(done);
      options_.obey_stop_signal();
    };
  }
  for (const Pairings& list : lists) use(list, scorer_.score(list, uses_adapter, observe));
}

void Preference::complete_reference(const engine::Batches& batches, bool is_long) {
  score(missing_from_reference(batches), !options_.reference_is_base,
        is_long ? "running the reference" : nullptr,
        [this](const Pairings& pairings, std::span<const PerCompletion> log_probs) {
          reference_.add(pairings, log_probs);
        });
}

bool Preference::needs_starting_model(const std::function<engine::Batches()>& upcoming) const {
  return !options_.reference_is_base && count_pairings(missing_from_reference(upcoming())) > 0;
}

void Preference::run_starting_model(const engine::Batches& batches) {
  Stopwatch watch;
  const int64_t count = count_pairings(missing_from_reference(batches));
  complete_reference(batches, /*is_long=*/true);
  const double seconds = watch.lap();
  if (!options_.is_evaluation) reference_seconds_ = seconds;
  log_info("Reference: scored ", count, options_.is_evaluation ? " evaluation" : " training", " rows",
           loss_->has_baseline() ? " and mismatched pairs" : "", " with the starting model in ", std::fixed,
           std::setprecision(2), seconds, " s");
}

Json Preference::take_metrics() {
  scorer_.engine().sum_over_data_ranks<double>(sums_, "preference metrics");
  Json metrics = loss_->metrics(sums_, baseline_);
  if (const auto seconds = std::exchange(reference_seconds_, std::nullopt))
    metrics["reference_seconds"] = *seconds;
  return metrics;
}

}  // namespace shoal::objectives
