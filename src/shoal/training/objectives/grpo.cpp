#include "shoal/training/objectives/grpo.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/comm/numbers.h"
#include "shoal/core/log.h"
#include "shoal/nn/moe.h"
#include "shoal/training/objectives/completions.h"
#include "shoal/training/objectives/grpo_loss.h"

namespace shoal::objectives {
namespace {

constexpr size_t kGroupsShown = 3;
constexpr int64_t kConstantGroupsUntilWarning = 64;

// The samples of one prompt that need a backward pass.
struct TrainedGroup {
  planner::Work work(const PolicyModel& model) const {
    const planner::CostModel& costs = model.engine.costs();
    planner::Work sum;
    int64_t longest = 0;
    for (const inference::Rollout& rollout : rollouts) {
      const int64_t length = std::ssize(prompt) + std::ssize(rollout.tokens);
      longest = std::max(longest, length);
      sum.tokens += length;
      sum.cost += costs.work_of(length, std::ssize(rollout.tokens)).cost;
    }
    const int64_t repeats = model.decoder.shares_prefixes(longest) ? std::ssize(rollouts) - 1 : 0;
    const planner::Work spared = costs.work_of(std::ssize(prompt), 0);
    return {sum.tokens - repeats * spared.tokens, sum.cost - repeats * spared.cost};
  }

  std::vector<int32_t> prompt;
  std::vector<inference::Rollout> rollouts;
  std::vector<double> advantages;
};

// With `skips`, samples whose advantage is 0 are left out. If that is all of them, one stays, so that the
// optimizer gets its gradients of 0 and goes on with its momentum.
std::vector<TrainedGroup> groups_to_train(std::vector<ScoredGroup> groups, bool skips) {
  std::vector<TrainedGroup> trained;
  for (ScoredGroup& group : groups) {
    const std::vector<double> advantages = advantages_of(group.rewards);
    TrainedGroup kept{group.prompt};
    for (size_t i = 0; i < advantages.size(); ++i) {
      if (skips && advantages[i] == 0) continue;
      kept.rollouts.push_back(std::move(group.rollouts[i]));
      kept.advantages.push_back(advantages[i]);
    }
    if (!kept.rollouts.empty()) trained.push_back(std::move(kept));
  }
  if (trained.empty()) trained.push_back({groups.front().prompt, {groups.front().rollouts.front()}, {0.0}});
  return trained;
}

std::vector<CompletionGroup> completions_of(std::span<const TrainedGroup> groups) {
  std::vector<CompletionGroup> converted;
  for (const TrainedGroup& group : groups) {
    converted.push_back({{group.prompt.begin(), group.prompt.end()}});
    for (const inference::Rollout& rollout : group.rollouts) {
      converted.back().completions.emplace_back(rollout.tokens.begin(), rollout.tokens.end());
    }
  }
  return converted;
}

std::vector<float> floats_of(const at::Tensor& values) {
  const at::Tensor on_host = values.cpu().contiguous();
  return {on_host.const_data_ptr<float>(), on_host.const_data_ptr<float>() + on_host.numel()};
}

// An evaluation needs no pass of the trainer.
class RewardBatch : public engine::MicroBatch {
 public:
  explicit RewardBatch(std::span<const ScoredGroup> groups) {
    for (const ScoredGroup& group : groups) {
      count_ += std::ssize(group.rewards);
      sum_ = std::accumulate(group.rewards.begin(), group.rewards.end(), sum_);
    }
  }

  int64_t count() const override { return count_; }
  int64_t tokens() const override { return 0; }
  void forward() override {}
  Loss loss(std::optional<float> /*gradient_scale*/) override {
    return {at::scalar_tensor(-sum_, at::kDouble)};
  }

 private:
  int64_t count_ = 0;
  double sum_ = 0;
};

}  // namespace

class Grpo::Batch : public engine::MicroBatch {
 public:
  // Samples that need no backward still count in the loss's mean, so one micro-batch counts the whole step.
  Batch(Grpo& owner, std::vector<TrainedGroup> groups, bool counts_step)
      : owner_(owner),
        groups_(std::move(groups)),
        counts_step_(counts_step),
        policy_(completions(/*uses_adapter=*/true)) {}

  int64_t count() const override { return counts_step_ ? owner_.totals_.completion_tokens : 0; }
  int64_t tokens() const override { return counts_step_ ? owner_.totals_.prompt_tokens + count() : 0; }

  void forward() override {
    if (owner_.beta_ > 0 && !owner_.sampler_.has_reference()) {
      base_logprobs_ = floats_of(completions(/*uses_adapter=*/false).score());
    }
    policy_.forward();
  }

  Loss loss(std::optional<float> gradient_scale) override {
    std::vector<std::pair<const inference::Rollout*, double>> samples;
    for (const TrainedGroup& group : groups_) {
      for (size_t i = 0; i < group.rollouts.size(); ++i) {
        samples.emplace_back(&group.rollouts[i], group.advantages[i]);
      }
    }
    double sum = 0;
    const auto weigh = [&](size_t index, std::span<const float> logprobs) {
      const auto [rollout, advantage] = samples[index];
      const SampleLoss loss = score_sample(*rollout, advantage, logprobs, policy_.offsets()[index]);
      sum += loss.sum;
      std::vector<float> weights(loss.gradient.size());
      std::ranges::transform(loss.gradient, weights.begin(), [&](double gradient) {
        return static_cast<float>(gradient_scale.value() * gradient);
      });
      return weights;
    };
    Completions::Backward backward = policy_.backward(weigh, gradient_scale.value());
    return {backward.balance + sum, std::move(backward.outputs), std::move(backward.gradients)};
  }

 private:
  Completions completions(bool uses_adapter) const {
    return {owner_.model_,
            completions_of(groups_),
            {.temperature = owner_.sampler_.options().temperature,
             .uses_adapter = uses_adapter,
             .as_sampled = true}};
  }

  // Also adds the sample to the step's totals. Its tokens are the micro-batch's from `first` on.
  SampleLoss score_sample(const inference::Rollout& rollout, double advantage,
                          std::span<const float> logprobs, int64_t first) {
    // A token's log-probability in the reference, less that in the policy. Both come from the same kernels,
    // so it is 0 until the weights change.
    const auto reference_log_ratio = [&](size_t i) -> double {
      if (owner_.beta_ == 0) return 0;
      return owner_.sampler_.has_reference() ? rollout.reference_logprobs[i] - rollout.logprobs[i]
                                             : base_logprobs_[first + i] - logprobs[i];
    };
    Totals& totals = owner_.totals_;
    std::vector<SampledToken> tokens;
    tokens.reserve(logprobs.size());
    for (size_t i = 0; i < logprobs.size(); ++i) {
      tokens.push_back({logprobs[i] - rollout.logprobs[i], reference_log_ratio(i)});
      totals.logprob_gap = std::max(totals.logprob_gap, std::abs(tokens.back().gap));
    }
    SampleLoss loss = sample_loss(tokens, advantage, owner_.beta_);
    totals.kl += loss.kl;
    return loss;
  }

  Grpo& owner_;
  std::vector<TrainedGroup> groups_;
  bool counts_step_;
  Completions policy_;
  std::vector<float> base_logprobs_;  // For each completion token.
};

Grpo::Grpo(const PolicyModel& model, GrpoSampler sampler, double beta, bool reports_times)
    : model_(model), sampler_(std::move(sampler)), beta_(beta), reports_times_(reports_times) {}

engine::MicroBatches Grpo::prepare(std::span<const int64_t> rows, bool training) {
  std::vector<ScoredGroup> groups = sampler_.sample(rows, training);
  if (training) totals_ = {.is_training = true};
  tally(groups);
  if (training) return make_batches(std::move(groups));
  engine::MicroBatches batches;
  batches.push_back(
      std::make_unique<RewardBatch>(std::span(groups).first(is_first_data_rank() ? rows.size() : 0)));
  return batches;
}

void Grpo::tally(std::span<const ScoredGroup> groups) {
  for (const ScoredGroup& group : groups) {
    totals_.groups += 1;
    totals_.constant_groups += is_constant(group.rewards) ? 1 : 0;
    totals_.reward = std::accumulate(group.rewards.begin(), group.rewards.end(), totals_.reward);
    for (const inference::Rollout& rollout : group.rollouts) {
      totals_.prompt_tokens += std::ssize(group.prompt);
      totals_.completion_tokens += std::ssize(rollout.tokens);
      totals_.truncated += sampler_.is_truncated(rollout) ? 1 : 0;
    }
  }
  if (!totals_.is_training) return;
  warn_of_constant_rewards(groups);
  // The report shows the best and the worst sample of the first few prompts.
  for (const ScoredGroup& group : groups.first(std::min(groups.size(), kGroupsShown))) {
    const auto [worst, best] = std::ranges::minmax_element(group.rewards);
    Json completions = Json::array();
    for (const auto reward : {best, worst}) {
      const inference::Rollout& rollout = group.rollouts[reward - group.rewards.begin()];
      completions.push_back({{"text", sampler_.text_of(rollout.tokens)}, {"reward", *reward}});
    }
    totals_.samples.push_back(
        {{"prompt", sampler_.text_of(group.prompt)}, {"completions", std::move(completions)}});
  }
}

// A reward that no sample earns looks like a healthy run, whose loss is near 0 too.
void Grpo::warn_of_constant_rewards(std::span<const ScoredGroup> groups) {
  for (const ScoredGroup& group : groups) {
    constant_groups_in_a_row_ = is_constant(group.rewards) ? constant_groups_in_a_row_ + 1 : 0;
  }
  if (constant_groups_in_a_row_ < kConstantGroupsUntilWarning || std::exchange(has_warned_, true)) return;
  log_warning(
      "for each of the last ", constant_groups_in_a_row_,
      " prompts, all samples got the same reward, so they taught nothing. Check the reward against "
      "the samples in report.html; a higher --max-new-tokens, --generations or --temperature may help");
}

engine::MicroBatches Grpo::make_batches(std::vector<ScoredGroup> groups) {
  // In a mixture, every sample counts in the routers' loss, and decides which experts get an update.
  const bool skips = beta_ == 0 && sampler_.model().config().find<nn::MoeSpec>() == nullptr;
  std::vector<TrainedGroup> trained = groups_to_train(std::move(groups), skips);
  std::vector<int64_t> indices(trained.size());
  std::iota(indices.begin(), indices.end(), 0);
  const auto work_of = [&](int64_t index) { return trained[index].work(model_); };
  engine::MicroBatches batches;
  for (const std::vector<int64_t>& share : model_.engine.split_rows(indices, work_of)) {
    std::vector<TrainedGroup> own;
    own.reserve(share.size());
    for (const int64_t index : share) own.push_back(std::move(trained[index]));
    batches.push_back(
        std::make_unique<Batch>(*this, std::move(own), batches.empty() && is_first_data_rank()));
  }
  return batches;
}

bool Grpo::is_first_data_rank() const { return model_.engine.model().groups().index(layout::kDataAxes) == 0; }

Json Grpo::take_metrics() {
  Totals totals = std::exchange(totals_, {});
  const auto share = [](auto part, int64_t whole) {
    return static_cast<double>(part) / static_cast<double>(whole);
  };
  const int64_t samples = totals.groups * sampler_.options().generations;
  Json metrics = {{"reward", share(totals.reward, samples)},
                  {"completion_length", share(totals.completion_tokens, samples)},
                  {"truncated_share", share(totals.truncated, samples)}};
  if (!totals.is_training) return metrics;
  metrics["constant_reward_share"] = share(totals.constant_groups, totals.groups);
  metrics["logprob_gap"] = comm::all_reduce_number(model_.engine.model().world(), totals.logprob_gap,
                                                   comm::Reduction::Max, "the log-probability gap");
  if (beta_ > 0) {
    model_.engine.sum_over_data_ranks<double>({&totals.kl, 1}, "the KL divergence");
    metrics["kl"] = share(totals.kl, totals.completion_tokens);
  }
  if (reports_times_) {
    const auto [refresh, sampling, reward] = sampler_.seconds();
    metrics.update(
        {{"refresh_seconds", refresh}, {"sampling_seconds", sampling}, {"reward_seconds", reward}});
  }
  metrics["samples"] = std::move(totals.samples);
  return metrics;
}

}  // namespace shoal::objectives
