#include "shoal/training/zero/step.h"

#include <ATen/core/grad_mode.h>

#include <cmath>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/comm/numbers.h"
#include "shoal/training/zero/speculation.h"
#include "shoal/training/zero/squares.h"
#include "shoal/training/zero/update.h"
#include "shoal/training/zero/zenflow.h"

namespace shoal::zero {
namespace {

float gradient_scale(double loss_scale, double excess) {
  return static_cast<float>(1 / (loss_scale * excess));
}

}  // namespace

Stepper::Stepper(ShardedModel& model, const optim::Optimizer& optimizer, int64_t steps_per_epoch)
    : model_(model),
      optimizer_(optimizer),
      passing_squares_(
          at::zeros({std::ssize(model.pieces())}, at::device(accelerator::device()).dtype(at::kDouble))),
      measured_(model.pieces().size()) {
  const config::OffloadSettings& offload = model.policy().offload;
  if (offload.speculate) speculation_ = std::make_unique<Speculation>(model, optimizer);
  if (offload.zenflow) zenflow_ = std::make_unique<ZenFlow>(model, optimizer, steps_per_epoch);
  for (Piece& piece : model.pieces()) {
    piece.watch_gradient([this, &piece](const at::Tensor& sum, bool last) { watch(piece, sum, last); });
  }
}

Stepper::~Stepper() {
  for (Piece& piece : model_.pieces()) piece.watch_gradient(nullptr);
}

void Stepper::watch(Piece& piece, const at::Tensor& gradient, bool last_micro_batch) {
  if (!last_micro_batch) return;
  const Store& store = piece.store(kGradient);
  if (store.on_disk() || store.home() != gradient.device()) {
    const int64_t index = model_.index_of(piece);
    measure_squares(model_, piece, gradient, passing_squares_[index]);
    measured_[index] = store.version();
    if (zenflow_) zenflow_->watch(piece, gradient);
  }
  if (speculation_) speculation_->start(piece);
}

void Stepper::expect(const optim::Schedule::Values& now, double loss_scale) {
  if (speculation_) speculation_->expect(now, gradient_scale(loss_scale, 1));
}

std::vector<double> Stepper::shares_of_gradient_squares() {
  std::vector<double> shares(model_.pieces().size());
  std::vector<Measured> unseen;
  at::Tensor passing;
  for (const Piece& piece : model_.pieces()) {
    if (!piece.spec().trainable) continue;
    const int64_t index = model_.index_of(piece);
    if (measured_[index] != piece.store(kGradient).version()) {
      unseen.push_back({&piece, kGradient});
      continue;
    }
    if (!passing.defined()) passing = passing_squares_.cpu();
    shares[index] = passing.data_ptr<double>()[index];
  }
  const std::vector<double> read = shares_of_squares(model_, unseen);
  for (size_t i = 0; i < unseen.size(); ++i) shares[model_.index_of(*unseen[i].piece)] = read[i];
  return shares;
}

GradientSurvey Stepper::survey(double loss_scale, double max_norm) {
  const std::span<Piece> pieces = model_.pieces();
  // Each parameter's sum of squares, and then each one's users.
  std::vector<double> findings = shares_of_gradient_squares();
  for (const Piece& piece : pieces) findings.push_back(piece.parameter().take_used() ? 1 : 0);
  comm::all_reduce_numbers<double>(model_.world(), findings, comm::Reduction::Sum, "gradient norm");

  GradientSurvey survey;
  double squares = 0;
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (findings[pieces.size() + i] == 0) continue;
    survey.used.push_back(&pieces[i]);
    squares += findings[i];
    if (!std::isfinite(findings[i])) survey.non_finite = pieces[i].spec().name;
  }
  survey.norm = std::sqrt(squares) / loss_scale;
  const double excess = max_norm > 0 ? std::max(1.0, (survey.norm + 1e-6) / max_norm) : 1;
  survey.clipped_norm = survey.norm / excess;
  survey.gradient_scale = gradient_scale(loss_scale, excess);
  return survey;
}

void Stepper::finish(const GradientSurvey& survey, const optim::Schedule::Values& now) {
  const at::NoGradGuard no_graph;
  if (!survey.non_finite) {
    std::vector<Piece*> left = survey.used;
    if (speculation_) left = speculation_->commit(left, now, survey.gradient_scale);
    if (zenflow_) left = zenflow_->update(left, now, survey.gradient_scale);
    update(model_, left, optimizer_, now, survey.gradient_scale);
    mark_weights_stale();
  }
  discard_gradients();
}

void Stepper::mark_weights_stale() {
  for (ShardedModel::Unit& unit : model_.units()) {
    for (FlatBuffer& buffer : unit) {
      if (buffer.trainable()) buffer.mark_stale();
    }
  }
}

void Stepper::discard_gradients() {
  if (speculation_) speculation_->abandon();
  for (ShardedModel::Unit& unit : model_.units()) {
    for (FlatBuffer& buffer : unit) buffer.discard_gradients();
  }
  for (const Piece& piece : model_.pieces()) piece.parameter().take_used();
}

std::optional<double> Stepper::speculation_kept() const {
  return speculation_ ? std::optional(speculation_->share_kept()) : std::nullopt;
}

bool Stepper::has_pending_updates() const { return zenflow_ && zenflow_->has_pending_updates(); }

bool Stepper::show_pending_updates(bool shown) {
  const at::NoGradGuard no_graph;
  const bool changed = zenflow_ && zenflow_->show_pending_updates(shown);
  if (changed) mark_weights_stale();
  return changed;
}

void Stepper::apply_pending_updates() {
  if (!zenflow_) return;
  const at::NoGradGuard no_graph;
  zenflow_->apply_pending_updates();
  mark_weights_stale();
}

void Stepper::drop_pending_updates(const Piece& piece) {
  if (zenflow_) zenflow_->drop_pending_updates(piece);
}

Json Stepper::state() const { return zenflow_ ? Json{{"zenflow", zenflow_->state()}} : Json(); }

void Stepper::restore(const Json& state, const StateSource& checkpoint) {
  const at::NoGradGuard no_graph;
  std::vector<Interval> intervals(model_.pieces().size());
  if (!state.contains("zenflow")) {
    if (zenflow_) zenflow_->restore(0, std::move(intervals));
    return;
  }
  // Sorted, so that finding a name does not take longer with each matrix.
  const LargeJson matrices = state["zenflow"].at("matrices");
  for (const Piece& piece : model_.pieces()) {
    const layout::TensorSpec& spec = piece.spec();
    // One that has had no update is frozen, or starts without the checkpoint's moments.
    if (piece.steps == 0 || !matrices.contains(spec.name)) continue;
    intervals[model_.index_of(piece)] =
        resume_interval(piece, Interval::from_json(matrices[spec.name], spec), checkpoint);
  }
  if (zenflow_) zenflow_->restore(state["zenflow"].at("steps"), std::move(intervals));
  mark_weights_stale();
}

std::optional<std::string> find_diverged(const ShardedModel& model) {
  std::vector<Measured> masters;
  for (const Piece& piece : model.pieces()) {
    piece.settle();
    if (piece.spec().trainable) masters.push_back({&piece, kMaster});
  }
  std::vector<double> squares = shares_of_squares(model, masters);
  comm::all_reduce_numbers<double>(model.world(), squares, comm::Reduction::Sum, "checking the weights");
  for (size_t i = 0; i < squares.size(); ++i) {
    if (!std::isfinite(squares[i])) return masters[i].piece->spec().name;
  }
  return std::nullopt;
}

}  // namespace shoal::zero
