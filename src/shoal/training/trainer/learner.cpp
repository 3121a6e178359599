#include "shoal/training/trainer/learner.h"

#include <ATen/core/grad_mode.h>

#include <array>
#include <numeric>

#include "shoal/backend/comm/numbers.h"
#include "shoal/backend/comm/traffic.h"
#include "shoal/core/log.h"
#include "shoal/core/stopwatch.h"

namespace shoal::trainer {
namespace {

constexpr size_t kRoot = nn::Decoder::kRootUnit;

}  // namespace

Learner::Learner(const models::Model& model, const config::TrainSettings& settings,
                 bool activation_checkpointing, const zero::Groups& groups, int64_t steps_per_epoch)
    : decoder_(model.decoder()),
      micro_batch_(settings.micro_batch),
      max_grad_norm_(settings.max_grad_norm),
      activation_checkpointing_(activation_checkpointing),
      optimizer_(settings.optimizer),
      sharded_(model.parameters().units(), zero::Policy::from(settings, groups.world->size()), optimizer_,
               groups),
      zero_optimizer_(sharded_, optimizer_, steps_per_epoch),
      coordinator_(sharded_, settings.prefetch) {
  std::vector<layout::TensorSpec> trainable = model.parameters().specs();
  std::erase_if(trainable, [](const layout::TensorSpec& spec) { return !spec.trainable; });
  if (const std::string split = optimizer_.describe_split(trainable); !split.empty()) log_info(split);
  sharded_.load([&](const layout::TensorSpec& spec, layout::Range range) { return model.read(spec, range); });
}

template <typename Number>
void Learner::sum_over_rows(std::span<Number> numbers, std::string_view what) const {
  comm::Communicator& world = sharded_.world();
  if (sharded_.policy().mesh.tensor_rank_of(world.rank()) != 0) std::ranges::fill(numbers, 0);
  comm::all_reduce_numbers(world, numbers, comm::Reduction::Sum, what);
}

StepOutcome Learner::step(const data::Dataset& data, std::span<const int64_t> rows, RandomKey noise,
                          const optim::Schedule::Values& rates, double loss_scale) {
  zero_optimizer_.show_pending_updates(false);
  Stopwatch watch;
  const std::vector<MicroBatch> batches = read_share(data, rows, noise);
  const double reading = watch.lap();
  std::array<int64_t, 2> counts{};
  for (const MicroBatch& batch : batches) {
    counts[0] += batch.tokens;
    counts[1] += batch.targets.numel();
  }
  // Every token weighs the same, whichever rank and micro-batch it fell to.
  sum_over_rows<int64_t>(counts, "token count");
  StepOutcome outcome{.tokens = counts[0],
                      .supervised_tokens = counts[1],
                      .phases = {.data = reading, .communication = watch.lap()}};
  if (outcome.supervised_tokens == 0) return outcome;

  const auto supervised = static_cast<double>(outcome.supervised_tokens);
  sharded_.take_disk_traffic();  // That of loading, saving or evaluating.
  const int64_t sent_before = comm::bytes_sent();
  zero_optimizer_.expect(rates, loss_scale);
  std::vector<at::Tensor> losses;
  losses.reserve(batches.size());
  for (const MicroBatch& batch : batches) {
    losses.push_back(accumulate(batch, static_cast<float>(loss_scale / supervised), &batch == &batches.back(),
                                outcome.phases));
  }
  watch.lap();  // The passes have timed themselves.
  auto loss = at::stack(losses).sum().item<double>();
  sum_over_rows<double>({&loss, 1}, "loss");
  outcome.loss = loss / supervised;
  outcome.phases.communication += watch.lap();

  const zero::GradientStats gradient_stats = zero_optimizer_.gradient_stats(loss_scale, max_grad_norm_);
  zero_optimizer_.finish(gradient_stats, rates);
  outcome.phases.optimizer = watch.lap();
  outcome.non_finite = gradient_stats.non_finite;
  outcome.sent_bytes = comm::bytes_sent() - sent_before;
  outcome.disk = sharded_.take_disk_traffic();
  if (gradient_stats.non_finite) return outcome;
  outcome.gradient_norm = gradient_stats.norm;
  outcome.clipped_norm = gradient_stats.clipped_norm;
  outcome.speculation_kept = zero_optimizer_.speculation_kept();
  return outcome;
}

double Learner::evaluate(const data::Dataset& data) {
  const at::NoGradGuard no_graph;
  zero_optimizer_.show_pending_updates(true);
  const int64_t rows_per_pass = micro_batch_ * sharded_.policy().mesh.data_ranks();
  std::array<double, 2> sums{};  // Of losses, and of supervised tokens.
  for (int64_t first = 0; first < data.size(); first += rows_per_pass) {
    std::vector<int64_t> rows(std::min(rows_per_pass, data.size() - first));
    std::iota(rows.begin(), rows.end(), first);
    const MicroBatch batch = read_share(data, rows, std::nullopt).front();
    coordinator_.enter(kRoot);
    sums[0] += decoder_.loss(forward(batch.inputs), batch.targets, std::nullopt).sum.item<double>();
    sums[1] += static_cast<double>(batch.targets.numel());
    coordinator_.leave(kRoot);
  }
  coordinator_.take_waited_seconds();
  sum_over_rows<double>(sums, "evaluation loss");
  return sums[0] / sums[1];
}

std::vector<MicroBatch> Learner::read_share(const data::Dataset& data, std::span<const int64_t> rows,
                                            std::optional<RandomKey> noise) const {
  const layout::Mesh& mesh = sharded_.policy().mesh;
  std::vector<MicroBatch> batches;
  for (const layout::Range share : share_of_step(
           std::ssize(rows), micro_batch_, mesh.data_rank_of(sharded_.world().rank()), mesh.data_ranks())) {
    std::vector<data::Sample> samples;
    std::vector<RandomKey> keys;
    for (const int64_t row : rows.subspan(share.begin, share.size())) {
      samples.push_back(data.sample(row));
      if (noise) keys.push_back(noise->with(row));
    }
    batches.push_back(make_micro_batch(samples, std::move(keys)));
  }
  return batches;
}

nn::Decoder::Forward Learner::forward(const nn::Batch& batch) {
  return decoder_.forward(batch, [this](size_t unit, const ops::Block& block, const at::Tensor& input) {
    coordinator_.enter(unit);
    // Inside the unit, so that running the block again reuses the gather that backward needs anyway.
    at::Tensor output = activation_checkpointing_
                            ? ops::recompute_in_backward(block, input, zero::trains(sharded_.units()[unit]))
                            : block(input);
    coordinator_.leave(unit);
    return output;
  });
}

at::Tensor Learner::accumulate(const MicroBatch& batch, float gradient_scale, bool last,
                               PhaseSeconds& phases) {
  Stopwatch watch;
  const auto end_phase = [&](double& seconds) {
    const double waited = coordinator_.take_waited_seconds();
    phases.communication += waited;
    seconds += watch.lap() - waited;
  };
  coordinator_.set_last_micro_batch(last);
  coordinator_.enter(kRoot);
  coordinator_.open_gradients(kRoot);  // The loss adds the head's gradient before backward starts.
  const nn::Decoder::Forward pass = forward(batch.inputs);
  end_phase(phases.forward);
  const ops::HeadLoss loss = decoder_.loss(pass, batch.targets, gradient_scale);
  coordinator_.backward(coordinator_.leave(kRoot), {pass.states}, {loss.hidden_gradient});
  end_phase(phases.backward);
  return loss.sum;
}

}  // namespace shoal::trainer
