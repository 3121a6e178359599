#include "shoal/training/zero/zenflow.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/log.h"
#include "shoal/training/zero/columns.h"
#include "shoal/training/zero/squares.h"
#include "shoal/training/zero/update.h"

namespace shoal::zero {
namespace {

constexpr double kWorkerCoreShare = 0.5;
// With an automatic interval, columns whose gradients stay tiny would otherwise hold up all the others.
constexpr int64_t kLongestAutomaticInterval = 32;

int64_t count_important(const config::ZenFlowSettings& settings, const layout::TensorSpec& spec) {
  if (settings.important_share == 0) return 0;
  return std::max<int64_t>(
      1, static_cast<int64_t>(settings.important_share * static_cast<double>(count_columns(spec))));
}

std::span<const double> doubles_of(const at::Tensor& values) {
  return {values.data_ptr<double>(), static_cast<size_t>(values.numel())};
}

// Of equal scores, the first wins.
std::vector<bool> highest(std::span<const double> scores, int64_t count) {
  std::vector<size_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t column) { return std::pair(-scores[column], column); });
  std::vector<bool> chosen(scores.size());
  for (int64_t i = 0; i < count; ++i) chosen[order[i]] = true;
  return chosen;
}

double mean_score(std::span<const double> scores, const std::vector<bool>& important, bool of_important) {
  double sum = 0, count = 0;
  for (size_t column = 0; column < scores.size(); ++column) {
    if (important[column] != of_important) continue;
    sum += scores[column];
    ++count;
  }
  return sum / std::max(1.0, count);
}

void run(std::optional<Worker>& worker, Visit visit) {
  worker ? worker->start(std::move(visit)) : for_each_chunk(visit);
}

at::Tensor read_own_state(const ParamShard& shard, const std::string& name, layout::Range part) {
  const auto index = std::ranges::find(shard.state_names(), name) - shard.state_names().begin();
  return shard.read(state_field(index), part, at::kCPU);
}

// In steps; 0 is only once.
int64_t steps_between_selections(const config::ZenFlowSettings& settings, int64_t steps_per_epoch) {
  if (!settings.select_by_epoch) return settings.select_interval;
  if (settings.steps_per_epoch > 0) steps_per_epoch = settings.steps_per_epoch;
  if (steps_per_epoch == 0) {
    constexpr const char* kRemedy =
        "set zenflow.steps_per_epoch, or set select_strategy to step and give select_interval";
    require(!settings.strategy_given,
            "zenflow.select_strategy is epoch, but the length of an epoch is not known; ", kRemedy);
    log_info(
        "note: the length of an epoch is not known, so ZenFlow selects its columns once; to select again, ",
        kRemedy);
  }
  return settings.select_interval * steps_per_epoch;
}

}  // namespace

std::vector<std::string> ZenFlow::state_names(const config::ZenFlowSettings& settings,
                                              const layout::TensorSpec& spec) {
  if (spec.shape.size() < 2 || count_important(settings, spec) >= count_columns(spec)) return {};
  std::vector<std::string> names = {kGradientSum};
  if (settings.overlap) names.emplace_back(kNextMaster);
  return names;
}

ZenFlow::ZenFlow(ShardedModel& model, const optim::Optimizer& optimizer, int64_t steps_per_epoch)
    : model_(model),
      optimizer_(optimizer),
      settings_(*model.policy().offload.zenflow),
      select_every_(steps_between_selections(settings_, steps_per_epoch)),
      by_shard_(model.param_shards().size()) {
  for (const ParamShard& shard : model.param_shards()) {
    if (!shard.spec().trainable) continue;
    const optim::Rule rule = optimizer.rule(shard.spec(), {}, 1);
    require(rule.can_be_taken_back() && std::holds_alternative<kernels::Adam>(rule.formula),
            "ZenFlow needs Adam or AdamW, which ", shard.spec().name,
            " does not have; change the optimizer, or remove \"zenflow\"");
  }
  for (ParamShard& shard : model.param_shards()) {
    if (!shard.defers_updates()) continue;
    Matrix& matrix = matrices_.emplace_back(Matrix{shard, {shard, settings_.offload_moments}});
    by_shard_[model.index_of(shard)] = &matrix;
    shard.on_settle = [&matrix] { matrix.values.put_back(); };
    shard.read_complete = [&matrix](layout::Range part) {
      if (!matrix.interval.has_pending_updates()) return matrix.shard.read(kMaster, part, at::kCPU);
      return with_pending_updates(matrix.shard, matrix.interval, part, read_own_state).master;
    };
  }
  if (!settings_.overlap) return;
  cores_.emplace(model.policy(), kWorkerCoreShare);
  adder_.emplace(*cores_);
  updater_.emplace(*cores_);
}

ZenFlow::~ZenFlow() {
  for (const Matrix& matrix : matrices_) {
    matrix.shard.on_settle = nullptr;
    matrix.shard.read_complete = nullptr;
  }
}

bool ZenFlow::needs_scores(const Matrix& matrix) const {
  return matrix.interval.selection_due || !settings_.update_interval;
}

void ZenFlow::watch(const ParamShard& shard, const at::Tensor& gradient) {
  Matrix* matrix = by_shard_[model_.index_of(shard)];
  if (matrix != nullptr && steps_ >= settings_.warm_up_steps) read_gradient(*matrix, gradient);
}

void ZenFlow::read_gradient(Matrix& matrix, at::Tensor gradient) {
  const ParamShard& shard = matrix.shard;
  OffloadBuffer& store = shard.store(kGradient);
  Readings& readings = matrix.readings;
  if (readings.version != store.version()) readings = {};
  const bool score = needs_scores(matrix) && !readings.scores.defined();
  const bool pick = !matrix.interval.selection_due && !readings.important.defined();
  if (!score && !pick) return;
  if (!gradient.defined()) gradient = store.memory().to(accelerator::device());
  if (score) {
    readings.scores = column_sums(shard.spec(), gradient, shard.range().begin, counted_runs(model_, shard));
  }
  if (pick) readings.important = matrix.values.pick(gradient);
  readings.version = store.version();
}

// Each matrix's scores summed over the ranks, on the host; undefined where they are not needed.
std::vector<at::Tensor> ZenFlow::share_scores(std::span<Matrix* const> matrices) {
  std::vector<at::Tensor> shares, scores(matrices.size());
  for (Matrix* matrix : matrices) {
    if (!needs_scores(*matrix)) continue;
    read_gradient(*matrix);
    shares.push_back(matrix->readings.scores);
  }
  if (shares.empty()) return scores;
  at::Tensor rest = at::cat(shares);
  model_.world().all_reduce(rest, comm::Reduction::Sum, "ZenFlow's column scores");
  rest = rest.cpu();
  for (size_t i = 0; i < matrices.size(); ++i) {
    if (!needs_scores(*matrices[i])) continue;
    scores[i] = rest.narrow(0, 0, count_columns(matrices[i]->shard.spec()));
    rest = rest.slice(0, scores[i].numel());
  }
  return scores;
}

void ZenFlow::select(Matrix& matrix, const at::Tensor& scores, const optim::Schedule::Values& now) {
  Interval& interval = matrix.interval;
  const ParamShard& shard = matrix.shard;
  const auto adam = std::get<kernels::Adam>(optimizer_.rule(shard.spec(), now, 1).formula);
  if (interval.important.empty()) {
    interval.rest_updates = shard.steps;
  } else {
    install_next(matrix);
    matrix.values.rescale(moment_factors(adam, shard.steps, interval.rest_updates));
    matrix.values.put_back();
  }
  interval.important = highest(doubles_of(scores), count_important(settings_, shard.spec()));
  interval.selection_due = false;
  matrix.values.choose(interval.important);
  matrix.values.rescale(moment_factors(adam, interval.rest_updates, shard.steps));
}

void ZenFlow::add_to_sum(Matrix& matrix, float gradient_scale) {
  const kernels::Descend add{.rate = -1, .shrink = matrix.interval.summed++ == 0 ? 0.0F : 1.0F};
  run(adder_, update_visit(matrix.shard, {&matrix.shard.store(kGradient), {&matrix.sum()}, {&matrix.sum()}},
                           {{add}}, gradient_scale));
}

bool ZenFlow::rest_is_due() const {
  if (settings_.update_interval) return (steps_ - settings_.warm_up_steps) % *settings_.update_interval == 0;
  double waiting = 0, caught_up = 0;
  for (const Matrix& matrix : matrices_) {
    const Interval& interval = matrix.interval;
    if (interval.summed >= kLongestAutomaticInterval) return true;
    if (interval.summed == 0) continue;
    ++waiting;
    if (interval.rest_mass >= interval.important_mass / static_cast<double>(interval.summed)) ++caught_up;
  }
  return caught_up >= std::max(1.0, std::floor(settings_.auto_ratio * waiting));
}

// The rule runs over all of the piece, which is quicker than leaving out the important columns. What it makes
// of those is never used.
void ZenFlow::update_rest(Matrix& matrix) {
  install_next(matrix);
  Interval& interval = matrix.interval;
  if (!interval.sum_is_pending()) return;
  matrix.values.take_out();
  Operands operands = in_place(matrix.shard);
  operands.gradient = &matrix.sum();
  if (settings_.overlap) {
    // The new masters take the sum's place, and the other array starts the next sum.
    std::swap(matrix.sum(), matrix.next());
    operands.gradient = operands.after[0] = &matrix.next();
    operands.weight = nullptr;
    interval.next_pending = true;
  }
  ++interval.rest_updates;
  const optim::Rule rule{{*interval.rule}};
  run(updater_,
      update_visit(matrix.shard, operands, rule, 1 / static_cast<float>(std::exchange(interval.summed, 0))));
  if (!settings_.overlap) matrix.values.show();
  interval.important_mass = interval.rest_mass = 0;
}

void ZenFlow::install_next(Matrix& matrix) {
  if (!std::exchange(matrix.interval.next_pending, false)) return;
  matrix.values.take_out();
  std::swap(matrix.shard.store(kMaster), matrix.next());
  for_each_chunk(copy_over(matrix.shard.store(kWeight), matrix.shard.store(kMaster)));
  matrix.values.show();
}

std::vector<ParamShard*> ZenFlow::update(std::span<ParamShard* const> used,
                                         const optim::Schedule::Values& now, float gradient_scale) {
  ensure(!shows_pending_, "a step was taken while the weights showed ZenFlow's pending updates");
  if (steps_++ < settings_.warm_up_steps) return {used.begin(), used.end()};
  std::vector<ParamShard*> left;
  std::vector<Matrix*> matrices;
  for (ParamShard* shard : used) {
    Matrix* matrix = by_shard_[model_.index_of(*shard)];
    matrix == nullptr ? left.push_back(shard) : matrices.push_back(matrix);
  }
  std::ranges::reverse(matrices);  // The next backward needs the last gradients' stores first.

  const std::vector<at::Tensor> scores = share_scores(matrices);
  for (size_t i = 0; i < matrices.size(); ++i) {
    Matrix& matrix = *matrices[i];
    Interval& interval = matrix.interval;
    if (interval.selection_due) select(matrix, scores[i], now);
    if (!settings_.update_interval) {
      interval.important_mass += gradient_scale * mean_score(doubles_of(scores[i]), interval.important, true);
      interval.rest_mass += gradient_scale * mean_score(doubles_of(scores[i]), interval.important, false);
    }
    read_gradient(matrix);
    matrix.values.update(optimizer_.rule(matrix.shard.spec(), now, ++matrix.shard.steps),
                         std::exchange(matrix.readings, {}).important, gradient_scale);
    add_to_sum(matrix, gradient_scale);
  }

  for (Matrix& matrix : matrices_) {
    const optim::Rule rule = optimizer_.rule(matrix.shard.spec(), now, matrix.interval.rest_updates + 1);
    matrix.interval.rule = std::get<kernels::Adam>(rule.formula);
  }

  // A sum must not span two selections.
  const bool select_next = select_every_ > 0 && steps_ % select_every_ == 0;
  if (select_next || rest_is_due()) {
    for (auto matrix = matrices_.rbegin(); matrix != matrices_.rend(); ++matrix) {
      update_rest(*matrix);
      matrix->interval.selection_due |= select_next;
    }
  }
  return left;
}

bool ZenFlow::has_pending_updates() const {
  return std::ranges::any_of(matrices_, &Interval::has_pending_updates, &Matrix::interval);
}

// ZenFlow's pieces always have masters of their own, so their weights can show either version.
bool ZenFlow::show_pending_updates(bool shown) {
  if (shown == shows_pending_ || (shown && !has_pending_updates())) return false;
  shows_pending_ = shown;
  for (const Matrix& matrix : matrices_) {
    const ParamShard& shard = matrix.shard;
    for (const layout::Range chunk : layout::chunks_of(shard.range())) {
      shard.write(kWeight, chunk, shard.read(shown ? kCompleteMaster : kMaster, chunk, at::kCPU));
    }
  }
  return true;
}

void ZenFlow::apply_pending_updates() {
  show_pending_updates(false);
  for (Matrix& matrix : matrices_) {
    update_rest(matrix);
    install_next(matrix);
  }
}

void ZenFlow::drop_pending_updates(const ParamShard& shard) {
  Matrix* matrix = by_shard_[model_.index_of(shard)];
  if (matrix == nullptr) return;
  Interval& interval = matrix->interval;
  interval.summed = 0;
  interval.next_pending = false;
  interval.important_mass = interval.rest_mass = 0;
}

Json ZenFlow::state() const {
  LargeJson matrices = LargeJson::object();
  for (const Matrix& matrix : matrices_) matrices[matrix.shard.spec().name] = matrix.interval.to_json();
  return {{"steps", steps_}, {"matrices", matrices}};
}

void ZenFlow::restore(int64_t steps, std::vector<Interval> intervals) {
  steps_ = steps;
  for (Matrix& matrix : matrices_) {
    matrix.values.put_back();
    matrix.interval = std::move(intervals[model_.index_of(matrix.shard)]);
    if (!matrix.interval.important.empty()) matrix.values.choose(matrix.interval.important);
  }
}

}  // namespace shoal::zero
