#include "shoal/training/objectives/grpo_sampler.h"

#include <ATen/core/grad_mode.h>

#include <algorithm>

#include "shoal/backend/comm/numbers.h"
#include "shoal/core/layout/balance.h"
#include "shoal/core/parallel.h"
#include "shoal/core/rank_environment.h"
#include "shoal/core/stopwatch.h"
#include "shoal/inference/options.h"

namespace shoal::objectives {
namespace {

// Half of the free memory is left for training and for the packed weights.
inference::Resources resources_for_sampling(comm::Communicator& world) {
  const int neighbours = rank_from_environment().value_or(RankInfo()).local_size;
  inference::Resources resources = inference::find_resources(thread_count(), neighbours, world);
  resources.memory_bytes /= 2;
  return resources;
}

void for_each_rollout(std::span<ScoredGroup> groups, const std::function<void(inference::Rollout&)>& visit) {
  for (ScoredGroup& group : groups) std::ranges::for_each(group.rollouts, std::ref(visit));
}

}  // namespace

GrpoSampler::GrpoSampler(models::Model& model, engine::TrainEngine& engine, const data::Dataset& data,
                         const rewards::Reward& reward, SamplingOptions options,
                         std::unique_ptr<const models::Model> reference)
    : model_(model),
      engine_(engine),
      data_(data),
      reward_(reward),
      options_(std::move(options)),
      reference_(std::move(reference)),
      tokenizer_(model.folder_of("tokenizer.json")),
      rollout_options_{.max_new_tokens = options_.max_new_tokens,
                       .temperature = options_.temperature,
                       .end_tokens = inference::read_end_tokens(model.folder_of("generation_config.json"),
                                                                tokenizer_.end_token()),
                       .resources = resources_for_sampling(engine.model().world()),
                       .stop_requested = options_.stop_requested} {}

std::vector<ScoredGroup> GrpoSampler::sample(std::span<const int64_t> rows, bool training) {
  // Every evaluation draws the same random numbers, so that only the weights set two of them apart.
  const RandomKey seed(options_.seed);
  const RandomKey key =
      training ? seed.with("samples").with(engine_.state().steps) : seed.with("evaluation samples");
  std::vector<ScoredGroup> groups;
  groups.reserve(rows.size());
  for (const int64_t row : rows) {
    groups.push_back(
        {{data_.prompt(row).prompt, key.with(row), std::vector<inference::Rollout>(options_.generations)}});
  }
  Stopwatch watch;
  refresh_weights();
  seconds_.refresh = watch.lap();
  sample_own_share(groups);
  model_.drop_packed();
  options_.obey_stop_signal();
  share_rollouts(groups);
  seconds_.sampling = watch.lap();
  score(rows, groups);
  seconds_.reward = watch.lap();
  return groups;
}

bool GrpoSampler::is_truncated(const inference::Rollout& rollout) const {
  return std::ranges::count(rollout_options_.end_tokens, rollout.tokens.back()) == 0;
}

std::string GrpoSampler::text_of(std::vector<int32_t> tokens) const {
  std::erase_if(tokens, [&](int32_t id) { return tokenizer_.is_special(id); });
  return tokenizer_.decode(tokens);
}

// A packed base stays as it is, so with LoRA this packs little more than the adapter.
void GrpoSampler::refresh_weights() {
  const at::NoGradGuard no_graph;
  zero::ParamCoordinator& coordinator = engine_.coordinator();
  const auto with_unit = [&](size_t unit, const std::function<void()>& work) {
    coordinator.pre_forward(unit);
    work();
    coordinator.post_forward(unit);
  };
  const nn::PackedFormat format =
      model_.parameters().packed_base().value_or(nn::sampling_format(options_.dtype));
  // Inside the root unit, each layer is prefetched as in a forward pass.
  with_unit(engine::TrainEngine::kRootUnit, [&] { model_.pack_trained(format, with_unit); });
  coordinator.wait();
  coordinator.take_waited_seconds();  // Keeps these waits out of the step's later phases.
}

// A group stays on one rank, where its prompt is computed once.
void GrpoSampler::sample_own_share(std::span<ScoredGroup> groups) {
  std::vector<double> costs;
  costs.reserve(groups.size());
  for (const ScoredGroup& group : groups) {
    costs.push_back(
        static_cast<double>(std::ssize(group.prompt) + options_.generations * options_.max_new_tokens));
  }
  const std::vector<int> owners = layout::balance(costs, engine_.state().data_ranks);
  const int rank = engine_.model().groups().index(layout::kDataAxes);
  std::vector<inference::RolloutGroup> own;
  for (size_t i = 0; i < groups.size(); ++i) {
    if (owners[i] == rank) own.push_back(groups[i]);
  }
  inference::sample_rollouts(model_, rollout_options_, own);
  if (reference_) inference::score_rollouts(*reference_, rollout_options_, own);
  for (size_t i = 0, next = 0; i < groups.size(); ++i) {
    if (owners[i] == rank) groups[i].rollouts = std::move(own[next++].rollouts);
  }
}

// One rank has each rollout and the others add zeros, so a sum copies it exactly.
void GrpoSampler::share_rollouts(std::span<ScoredGroup> groups) const {
  std::vector<int64_t> lengths;
  for_each_rollout(groups,
                   [&](inference::Rollout& rollout) { lengths.push_back(std::ssize(rollout.tokens)); });
  engine_.sum_over_data_ranks<int64_t>(lengths, "the samples' lengths");
  const auto share = [&](auto list) {
    std::vector<double> values;
    auto length = lengths.begin();
    for_each_rollout(groups, [&](inference::Rollout& rollout) {
      (rollout.*list).resize(*length++);
      values.insert(values.end(), (rollout.*list).begin(), (rollout.*list).end());
    });
    engine_.sum_over_data_ranks<double>(values, "the samples");
    auto next = values.begin();
    for_each_rollout(groups, [&](inference::Rollout& rollout) {
      for (auto& value : rollout.*list) value = static_cast<std::decay_t<decltype(value)>>(*next++);
    });
  };
  share(&inference::Rollout::tokens);
  share(&inference::Rollout::logprobs);
  if (reference_) share(&inference::Rollout::reference_logprobs);
}

// Rank 0 scores all the samples in order, so even a reward that keeps state does not depend on the layout.
void GrpoSampler::score(std::span<const int64_t> rows, std::span<ScoredGroup> groups) const {
  constexpr const char* kWhat = "the rewards";
  comm::Communicator& world = engine_.model().world();
  std::vector<double> rewards;
  std::vector<uint8_t> failure;
  if (world.rank() == 0) {
    try {
      rewards = rewards_of(rows, groups);
    } catch (const rewards::RewardError& error) {
      const std::string_view cause = error.what();
      failure.assign(cause.begin(), cause.end());
    }
  }
  world.await(/*root=*/0, kWhat);
  comm::broadcast_numbers(world, failure, /*root=*/0, kWhat);
  if (!failure.empty()) {
    options_.obey_stop_signal();  // It ends the wait for a reward, and may have ended the reward's program.
    throw engine::Interruption(std::string(failure.begin(), failure.end()));
  }
  comm::broadcast_numbers(world, rewards, /*root=*/0, kWhat);
  for (auto next = rewards.begin(); ScoredGroup& group : groups) {
    group.rewards.assign(next, next + options_.generations);
    next += options_.generations;
  }
}

std::vector<double> GrpoSampler::rewards_of(std::span<const int64_t> rows,
                                            std::span<const ScoredGroup> groups) const {
  std::vector<Json> fields(rows.size());
  std::vector<rewards::Sample> samples;
  for (size_t i = 0; i < rows.size(); ++i) {
    fields[i] = data_.prompt(rows[i]).fields;
    const std::string location = data_.location(rows[i]);
    for (int number = 0; const inference::Rollout& rollout : groups[i].rollouts) {
      samples.push_back({&fields[i], text_of(rollout.tokens), rollout.tokens,
                         concat("sample ", ++number, " of ", location)});
    }
  }
  return reward_(samples);
}

}  // namespace shoal::objectives
