#include "shoal/training/objectives/completions.h"

#include <ATen/core/grad_mode.h>

#include <algorithm>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/ops/attention.h"
#include "shoal/core/error.h"

namespace shoal::objectives {
namespace {

// A log-probability is the negative of the head's cross-entropy.
constexpr float kLogProbScale = -1;

// How many of the prompt's tokens the completions share. Each keeps its own copy of the last one, so that
// every scored token is predicted from a row of its own.
int64_t shared_tokens(const nn::Decoder& decoder, const CompletionGroup& group) {
  const auto can_share = [&](const std::vector<int64_t>& completion) {
    return decoder.shares_prefixes(std::ssize(group.prompt) + std::ssize(completion));
  };
  const bool shares = group.completions.size() > 1 && std::ranges::all_of(group.completions, can_share);
  return shares ? std::ssize(group.prompt) - 1 : 0;
}

}  // namespace

Completions::Completions(const PolicyModel& model, std::span<const CompletionGroup> groups,
                         ScoringOptions options)
    : model_(model), temperature_(options.temperature) {
  ensure(options.uses_adapter || model.has_base(), "the model has no adapter that can be turned off");
  if (!options.uses_adapter) inputs_.adapters = nn::AdapterMap::off();
  std::vector<int64_t> ids, wanted, targets;
  inputs_.offsets = {0};
  const auto end_sequence = [&](int64_t prefix) {
    inputs_.offsets.push_back(std::ssize(ids));
    inputs_.prefixes.push_back(prefix);
  };
  for (const CompletionGroup& group : groups) {
    ensure(!group.prompt.empty(), "a completion needs a prompt of at least one token");
    const int64_t shared = shared_tokens(model.decoder, group);
    const int64_t prefix = shared > 0 ? std::ssize(inputs_.prefixes) : ops::kNoPrefix;
    ids.insert(ids.end(), group.prompt.begin(), group.prompt.begin() + shared);
    if (shared > 0) end_sequence(ops::kNoPrefix);
    for (const std::vector<int64_t>& completion : group.completions) {
      ids.insert(ids.end(), group.prompt.begin() + shared, group.prompt.end());
      for (const int64_t token : completion) {
        wanted.push_back(std::ssize(ids) - 1);
        targets.push_back(token);
        ids.push_back(token);
      }
      end_sequence(prefix);
      offsets_.push_back(std::ssize(targets));
      tokens_ += std::ssize(group.prompt) + std::ssize(completion);
    }
  }
  // A rank without rows must still join the collectives, so it runs one token that is not scored.
  if (ids.empty()) {
    ids = {0};
    end_sequence(ops::kNoPrefix);
  }
  inputs_.ids = accelerator::upload(ids);
  inputs_.wanted = accelerator::upload(wanted);
  targets_ = accelerator::upload(targets);
  inputs_.rounds_as_generation = options.as_sampled && accelerator::has_cpu_kernels(inputs_.ids);
}

at::Tensor Completions::score() const {
  const at::NoGradGuard no_graph;
  zero::ParamCoordinator& coordinator = model_.engine.coordinator();
  coordinator.pre_forward(nn::Decoder::kRootUnit);
  const ops::HeadLoss head =
      model_.decoder.head_loss(model_.forward(inputs_), targets_, std::nullopt, {temperature_});
  coordinator.post_forward(nn::Decoder::kRootUnit);
  // Outside a micro-batch, the caller's own time already includes these waits.
  if (!coordinator.is_running()) coordinator.take_waited_seconds();
  return head.log_probs;
}

void Completions::forward() {
  output_ = model_.forward(inputs_);
  unweighted_ = {};
}

at::Tensor Completions::log_probs() {
  // A frozen head's only gradient is that of its input, whose rows can be weighted later. In fp16 they would
  // underflow before the loss scale had reached them.
  const bool keeps_gradient = output_.states.requires_grad() && !model_.decoder.trains_head() &&
                              output_.states.scalar_type() != at::kHalf;
  unweighted_ = model_.decoder.head_loss(
      output_, targets_, keeps_gradient ? std::optional(kLogProbScale) : std::nullopt, {temperature_});
  return unweighted_.log_probs;
}

Completions::Backward Completions::backward(const at::Tensor& weights, float balance_scale) {
  ensure(weights.sizes() == targets_.sizes(), "the weights ", weights.sizes(), " do not fit ",
         targets_.numel(), " tokens");
  if (!unweighted_.hidden_gradient.defined()) {
    const auto weigh = [&](const at::Tensor& chunk, int64_t first) {
      return weights.narrow(0, first, chunk.size(0));
    };
    return finish(model_.decoder.head_loss(output_, targets_, kLogProbScale, {temperature_, weigh}),
                  balance_scale);
  }
  ops::HeadLoss head = std::exchange(unweighted_, {});
  head.hidden_gradient.mul_(weights.detach().unsqueeze(1));
  return finish(head, balance_scale);
}

Completions::Backward Completions::backward(const Weigh& weigh, float balance_scale) {
  size_t next = 0;
  const auto weigh_chunk = [&](const at::Tensor& chunk, int64_t first) {
    const at::Tensor on_host = chunk.cpu();
    const std::span values(on_host.const_data_ptr<float>(), on_host.numel());
    std::vector<float> weights;
    for (; next + 1 < offsets_.size() && offsets_[next + 1] <= first + on_host.numel(); ++next) {
      const auto own = values.subspan(offsets_[next] - first, offsets_[next + 1] - offsets_[next]);
      std::ranges::copy(weigh(next, own), std::back_inserter(weights));
    }
    return at::tensor(weights, at::kFloat).to(chunk.device());
  };
  const int64_t most = ops::chunk_tokens(output_.states);
  const auto is_too_long = [&](int64_t begin, int64_t end) { return end - begin > most; };
  if (std::ranges::adjacent_find(offsets_, is_too_long) != offsets_.end()) {
    return backward(weigh_chunk(log_probs(), 0), balance_scale);
  }
  const ops::LossOptions options{temperature_, weigh_chunk, offsets_};
  return finish(model_.decoder.head_loss(output_, targets_, kLogProbScale, options), balance_scale);
}

at::Tensor Completions::balance() const { return model_.decoder.balance_loss(output_, 0); }

Completions::Backward Completions::finish(const ops::HeadLoss& head, float balance_scale) const {
  return {head.log_probs,
          model_.decoder.balance_loss(output_, balance_scale),
          {output_.states},
          {head.hidden_gradient}};
}

}  // namespace shoal::objectives
