#include "shoal/zero/zenflow.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "shoal/accelerator/device.h"
#include "shoal/base/log.h"
#include "shoal/zero/columns.h"
#include "shoal/zero/squares.h"
#include "shoal/zero/update.h"

namespace shoal::zero {
namespace {

constexpr double kWorkerCoreShare = 0.5;
// With an automatic interval, columns whose gradients stay tiny would otherwise hold up all the others.
constexpr int64_t kLongestAutomaticInterval = 32;
constexpr std::string_view kHexDigits = "0123456789abcdef";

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

// Adam's moments start at zero, and after n updates have come 1 - beta^n of the way. These factors make those
// that have had `from` updates look as if they had had `to`.
std::array<double, 2> moment_factors(const kernels::Adam& adam, int64_t from, int64_t to) {
  const auto factor = [&](const kernels::Average& average) {
    const double beta = 1.0 - average.new_share;
    return from == 0 ? 1 : (1 - std::pow(beta, to)) / (1 - std::pow(beta, from));
  };
  return {factor(adam.first), factor(adam.second)};
}

// Four columns a digit, the first in the lowest bit.
std::string to_hex(const std::vector<bool>& columns) {
  std::string digits;
  for (size_t first = 0; first < columns.size(); first += 4) {
    size_t digit = 0;
    for (size_t bit = 0; bit < 4 && first + bit < columns.size(); ++bit) {
      digit |= (columns[first + bit] ? 1U : 0U) << bit;
    }
    digits += kHexDigits[digit];
  }
  return digits;
}

std::vector<bool> from_hex(const std::string& digits, int64_t count) {
  std::vector<bool> columns(digits.empty() ? 0 : count);
  for (size_t i = 0; i < columns.size(); ++i) {
    columns[i] = (kHexDigits.find(digits.at(i / 4)) >> i % 4 & 1U) != 0;
  }
  return columns;
}

void run(std::optional<Worker>& worker, Visit visit) {
  worker ? worker->start(std::move(visit)) : sweep(visit);
}

}  // namespace

std::vector<std::string> ZenFlow::state_names(const config::ZenFlowSettings& settings,
                                              const layout::TensorSpec& spec) {
  if (spec.shape.size() < 2 || count_important(settings, spec) >= count_columns(spec)) return {};
  std::vector<std::string> names = {"zenflow_sum"};
  if (settings.overlap) names.emplace_back(kNextMaster);
  return names;
}

ZenFlow::ZenFlow(ShardedModel& model, const optim::Optimizer& optimizer, int64_t steps_per_epoch)
    : model_(model),
      optimizer_(optimizer),
      settings_(*model.policy().offload.zenflow),
      select_every_(settings_.select_interval * (settings_.select_by_epoch ? steps_per_epoch : 1)),
      by_piece_(model.pieces().size()) {
  if (select_every_ == 0 && settings_.select_by_epoch) {
    log_warning(
        "the length of an epoch is not known, so ZenFlow selects its columns only once; set "
        "\"select_strategy\" to \"step\" and give \"select_interval\"");
  }
  for (const Piece& piece : model.pieces()) {
    if (!piece.spec().trainable) continue;
    const optim::Rule rule = optimizer.rule(piece.spec(), {}, 1);
    require(rule.can_be_taken_back() && std::holds_alternative<kernels::Adam>(rule.formula),
            "ZenFlow needs Adam or AdamW, which ", piece.spec().name,
            " does not have; change the optimizer, or remove \"zenflow\"");
  }
  for (Piece& piece : model.pieces()) {
    if (piece.state_names().size() == piece.rule_states()) continue;
    Matrix& matrix = matrices_.emplace_back(Matrix{piece, {piece, settings_.offload_moments}});
    by_piece_[model.index_of(piece)] = &matrix;
    piece.on_settle = [&matrix] { matrix.values.put_back(); };
  }
  if (!settings_.overlap) return;
  cores_.emplace(model.policy(), kWorkerCoreShare);
  adder_.emplace(*cores_);
  updater_.emplace(*cores_);
}

ZenFlow::~ZenFlow() {
  for (const Matrix& matrix : matrices_) matrix.piece.on_settle = nullptr;
}

bool ZenFlow::needs_scores(const Matrix& matrix) const {
  return matrix.progress.selection_due || !settings_.update_interval;
}

void ZenFlow::watch(const Piece& piece, const at::Tensor& gradient) {
  Matrix* matrix = by_piece_[model_.index_of(piece)];
  if (matrix != nullptr && steps_ >= settings_.warm_up_steps) read_gradient(*matrix, gradient);
}

void ZenFlow::read_gradient(Matrix& matrix, at::Tensor gradient) {
  const Piece& piece = matrix.piece;
  Store& store = piece.store(kGradient);
  Readings& readings = matrix.readings;
  if (readings.version != store.version()) readings = {};
  const bool score = needs_scores(matrix) && !readings.scores.defined();
  const bool pick = !matrix.progress.selection_due && !readings.important.defined();
  if (!score && !pick) return;
  if (!gradient.defined()) gradient = store.memory().to(accelerator::device());
  if (score) {
    readings.scores = column_sums(piece.spec(), gradient, piece.range().begin, counted_runs(model_, piece));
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
    scores[i] = rest.narrow(0, 0, count_columns(matrices[i]->piece.spec()));
    rest = rest.slice(0, scores[i].numel());
  }
  return scores;
}

void ZenFlow::select(Matrix& matrix, const at::Tensor& scores, const optim::Schedule::Values& now) {
  Progress& progress = matrix.progress;
  const Piece& piece = matrix.piece;
  const auto adam = std::get<kernels::Adam>(optimizer_.rule(piece.spec(), now, 1).formula);
  if (progress.important.empty()) {
    progress.rest_updates = piece.steps;
  } else {
    install_next(matrix);
    matrix.values.rescale(moment_factors(adam, piece.steps, progress.rest_updates));
    matrix.values.put_back();
  }
  progress.important = highest(doubles_of(scores), count_important(settings_, piece.spec()));
  progress.selection_due = false;
  matrix.values.choose(progress.important);
  matrix.values.rescale(moment_factors(adam, progress.rest_updates, piece.steps));
}

void ZenFlow::add_to_sum(Matrix& matrix, float gradient_scale) {
  const kernels::Descend add{.rate = -1, .shrink = matrix.progress.summed++ == 0 ? 0.0F : 1.0F};
  run(adder_, update_visit(matrix.piece, {&matrix.piece.store(kGradient), {&matrix.sum()}, {&matrix.sum()}},
                           {{add}}, gradient_scale));
}

bool ZenFlow::rest_is_due() const {
  if (settings_.update_interval) return (steps_ - settings_.warm_up_steps) % *settings_.update_interval == 0;
  double waiting = 0, caught_up = 0;
  for (const Matrix& matrix : matrices_) {
    const Progress& progress = matrix.progress;
    if (progress.summed >= kLongestAutomaticInterval) return true;
    if (progress.summed == 0) continue;
    ++waiting;
    if (progress.rest_mass >= progress.important_mass / static_cast<double>(progress.summed)) ++caught_up;
  }
  return caught_up >= std::max(1.0, std::floor(settings_.auto_ratio * waiting));
}

// The rule runs over all of the piece, which is quicker than leaving out the important columns. What it makes
// of those is never used.
void ZenFlow::update_rest(Matrix& matrix, const optim::Schedule::Values& now) {
  install_next(matrix);
  Progress& progress = matrix.progress;
  if (progress.summed == 0) return;
  matrix.values.take_out();
  Operands operands = in_place(matrix.piece);
  operands.gradient = &matrix.sum();
  if (settings_.overlap) {
    // The new masters take the sum's place, and the other array starts the next sum.
    std::swap(matrix.sum(), matrix.next());
    operands.gradient = operands.after[0] = &matrix.next();
    operands.weight = nullptr;
    progress.next_pending = true;
  }
  const optim::Rule rule = optimizer_.rule(matrix.piece.spec(), now, ++progress.rest_updates);
  run(updater_,
      update_visit(matrix.piece, operands, rule, 1 / static_cast<float>(std::exchange(progress.summed, 0))));
  if (!settings_.overlap) matrix.values.show();
  progress.important_mass = progress.rest_mass = 0;
}

void ZenFlow::install_next(Matrix& matrix) {
  if (!std::exchange(matrix.progress.next_pending, false)) return;
  matrix.values.take_out();
  std::swap(matrix.piece.store(kMaster), matrix.next());
  sweep(copy_over(matrix.piece.store(kWeight), matrix.piece.store(kMaster)));
  matrix.values.show();
}

std::vector<Piece*> ZenFlow::update(std::span<Piece* const> used, const optim::Schedule::Values& now,
                                    float gradient_scale) {
  if (steps_++ < settings_.warm_up_steps) return {used.begin(), used.end()};
  std::vector<Piece*> left;
  std::vector<Matrix*> matrices;
  for (Piece* piece : used) {
    Matrix* matrix = by_piece_[model_.index_of(*piece)];
    matrix == nullptr ? left.push_back(piece) : matrices.push_back(matrix);
  }
  std::ranges::reverse(matrices);  // The next backward needs the last gradients' stores first.

  const std::vector<at::Tensor> scores = share_scores(matrices);
  for (size_t i = 0; i < matrices.size(); ++i) {
    Matrix& matrix = *matrices[i];
    Progress& progress = matrix.progress;
    if (progress.selection_due) select(matrix, scores[i], now);
    if (!settings_.update_interval) {
      progress.important_mass += gradient_scale * mean_score(doubles_of(scores[i]), progress.important, true);
      progress.rest_mass += gradient_scale * mean_score(doubles_of(scores[i]), progress.important, false);
    }
    read_gradient(matrix);
    matrix.values.update(optimizer_.rule(matrix.piece.spec(), now, ++matrix.piece.steps),
                         std::exchange(matrix.readings, {}).important, gradient_scale);
    add_to_sum(matrix, gradient_scale);
  }

  // A sum must not span two selections.
  const bool select_next = select_every_ > 0 && steps_ % select_every_ == 0;
  if (select_next || rest_is_due()) {
    for (auto matrix = matrices_.rbegin(); matrix != matrices_.rend(); ++matrix) {
      update_rest(*matrix, now);
      matrix->progress.selection_due |= select_next;
    }
  }
  return left;
}

Json ZenFlow::state() const {
  LargeJson matrices = LargeJson::object();
  for (const Matrix& matrix : matrices_) {
    const Progress& progress = matrix.progress;
    matrices[matrix.piece.spec().name] = {{"important", to_hex(progress.important)},
                                          {"selection_due", progress.selection_due},
                                          {"summed", progress.summed},
                                          {"rest_updates", progress.rest_updates},
                                          {"next_pending", progress.next_pending},
                                          {"masses", {progress.important_mass, progress.rest_mass}}};
  }
  return {{"steps", steps_}, {"matrices", matrices}};
}

void ZenFlow::restore(const Json& state) {
  steps_ = state.is_null() ? 0 : state.at("steps").get<int64_t>();
  for (Matrix& matrix : matrices_) {
    const layout::TensorSpec& spec = matrix.piece.spec();
    matrix.values.put_back();
    matrix.progress = {};
    if (state.is_null() || !state.at("matrices").contains(spec.name)) continue;
    const Json& saved = state["matrices"][spec.name];
    matrix.progress = {.important = from_hex(saved.at("important"), count_columns(spec)),
                       .selection_due = saved.at("selection_due"),
                       .summed = saved.at("summed"),
                       .rest_updates = saved.at("rest_updates"),
                       .next_pending = settings_.overlap && saved.at("next_pending"),
                       .important_mass = saved.at("masses").at(0),
                       .rest_mass = saved.at("masses").at(1)};
    if (!matrix.progress.important.empty()) matrix.values.choose(matrix.progress.important);
  }
}

}  // namespace shoal::zero
