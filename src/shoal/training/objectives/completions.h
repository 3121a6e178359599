#pragma once

#include <span>
#include <vector>

#include "shoal/training/objectives/policy_model.h"

namespace shoal::objectives {

// A prompt of at least one token, with one or more completions of it. A completion may be empty.
struct CompletionGroup {
  std::vector<int64_t> prompt;
  std::vector<std::vector<int64_t>> completions;
};

struct ScoringOptions {
  float temperature = 1;     // Divides the logits, after any soft cap.
  bool uses_adapter = true;  // False scores with the base model, which needs PolicyModel::has_base().

  // On the CPU, gives the sampler's log-probabilities even for 16-bit or quantized weights, at the cost of
  // fp32 activations; see nn::Batch::rounds_as_generation. For fp32 weights it changes nothing.
  bool as_sampled = false;
};

// One micro-batch of groups, for objectives that are functions of the completions' log-probabilities. There
// is no dropout. A prompt is computed once for all its completions, where the model allows that.
//
// Tensors of log-probabilities and of weights are fp32 [completion tokens] on the model's device, in the
// order of the groups and of their completions. Every rank must make the same calls, even with no groups.
class Completions {
 public:
  // The results of backward(). `outputs` and `gradients` are those of engine::MicroBatch::Loss.
  struct Backward {
    at::Tensor log_probs;
    // The routers' load-balancing loss as an fp64 scalar, in which each sequence counts once for each of its
    // completion's tokens. It is 0 if the model has none.
    at::Tensor balance;
    ops::Tensors outputs, gradients;
  };

  // The model must outlive it. The groups need not.
  Completions(const PolicyModel& model, std::span<const CompletionGroup> groups, ScoringOptions options = {});

  // The input tokens, with each prompt counted once for each of its completions.
  int64_t tokens() const { return tokens_; }

  // Where each completion starts among the completion tokens, followed by their count.
  const std::vector<int64_t>& offsets() const { return offsets_; }

  // The log-probabilities from a whole pass without a graph, as for a reference. It gathers the root unit
  // itself, so it suits Objective::prepare, and MicroBatch::forward before the call of forward().
  at::Tensor score() const;

  // The steps of an engine::MicroBatch follow. This one builds a graph if gradients are enabled.
  void forward();

  // After forward(), for evaluation or for weights that depend on more than one token.
  at::Tensor log_probs();

  // Starts backward for the sum of weights x log-probabilities + `balance_scale` x the load-balancing loss.
  // The weights, which are thus the loss's derivatives, must include the gradient scale. After log_probs(),
  // the logits are computed again only if the head trains.
  Backward backward(const at::Tensor& weights, float balance_scale);

  // The same without log_probs(), where a completion's weights depend only on its own log-probabilities.
  // `weigh` is called for each completion in order. If each fits a chunk of the loss, the logits are computed
  // only once.
  using Weigh = std::function<std::vector<float>(size_t completion, std::span<const float> log_probs)>;
  Backward backward(const Weigh& weigh, float balance_scale);

  // After forward(), the load-balancing loss as in Backward. It is for evaluation, and cancels the
  // `balance_scale` of an earlier backward().
  at::Tensor balance() const;

 private:
  Backward finish(const ops::HeadLoss& head, float balance_scale) const;

  const PolicyModel& model_;
  float temperature_;
  int64_t tokens_ = 0;
  std::vector<int64_t> offsets_ = {0};
  nn::Batch inputs_;
  at::Tensor targets_;
  nn::Decoder::Forward output_;
  ops::HeadLoss unweighted_;  // What log_probs() found, with the gradient for weights of 1 if it kept that.
};

}  // namespace shoal::objectives
