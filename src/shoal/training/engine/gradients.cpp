#include "shoal/training/engine/gradients.h"

#include <ATen/core/grad_mode.h>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/comm/numbers.h"
#include "shoal/core/error.h"
#include "shoal/training/zero/regroup.h"

namespace shoal::engine {
namespace {

bool has_foreign_gradient(const zero::Piece& piece) {
  return piece.spec().trainable && piece.parameter().value().grad().defined();
}

}  // namespace

Gradients::Gradients(zero::ShardedModel& model, zero::Passes& passes, const optim::LossScaler& scaler)
    : model_(model), passes_(passes), scaler_(scaler), generations_(model.pieces().size()) {
  passes_.before_backward = [this] { begin_backward(); };
  passes_.after_last_backward = [this] { agree_on_used(); };
}

void Gradients::set_divisor(int64_t divisor) {
  if (divisor == next_divisor_) return;
  collect();
  next_divisor_ = divisor;
}

void Gradients::begin_backward() {
  take_back();
  adopt_divisor();
  has_sums_ = visible_ = true;
  agreed_ = false;
  dropped_.clear();
}

// Only a step that mixes both kinds of backward has sums to convert.
void Gradients::adopt_divisor() {
  const double ratio = static_cast<double>(next_divisor_) / static_cast<double>(divisor_);
  divisor_ = next_divisor_;
  if (ratio == 1 || !has_sums_) return;
  passes_.wait();
  for (const zero::Piece& piece : model_.pieces()) {
    piece.change_gradient([&](const at::Tensor& sums) { sums.mul_(ratio); });
  }
}

void Gradients::collect() {
  const at::NoGradGuard no_graph;
  for (const zero::Piece& piece : model_.pieces()) {
    if (!has_foreign_gradient(piece)) continue;
    passes_.wait();
    begin_backward();
    piece.parameter().collect_foreign_gradient();
  }
}

void Gradients::complete() {
  take_back();
  collect();
  passes_.complete_gradients();
}

void Gradients::end_micro_batch() {
  take_back();
  collect();
  visible_ = false;
}

void Gradients::forget() {
  passes_.forget_gradients();
  has_sums_ = visible_ = false;
  lent_.clear();
  assigned_.clear();
  for (int64_t& generation : generations_) ++generation;
}

void Gradients::agree_on_used() {
  std::vector<int64_t> used;
  for (const zero::Piece& piece : model_.pieces()) {
    used.push_back(piece.parameter().is_used() || has_foreign_gradient(piece) ? 1 : 0);
  }
  comm::all_reduce_numbers<int64_t>(model_.world(), used, comm::Reduction::Max, "the end of a backward");
  for (const zero::Piece& piece : model_.pieces()) {
    if (used[model_.index_of(piece)] != 0) piece.parameter().mark_used();
  }
  agreed_ = true;
}

bool Gradients::is_visible(const zero::Piece& piece) const {
  if (has_foreign_gradient(piece) || assigned_.contains(&piece)) return true;
  if (!visible_ || dropped_.contains(&piece)) return false;
  // Every rank must give the same answer, or only some would go on to gather the gradient.
  const bool others_may_have_it =
      !agreed_ && model_.world().size() > 1 && piece.parameter().value().requires_grad();
  return piece.parameter().is_used() || others_may_have_it;
}

at::Tensor Gradients::assigned(const zero::Piece& piece) const {
  const auto found = assigned_.find(&piece);
  return found == assigned_.end() ? at::Tensor() : found->second;
}

at::Tensor Gradients::lend(const zero::Piece& piece) {
  const at::NoGradGuard no_graph;
  const layout::Mesh& mesh = model_.policy().mesh;
  require(mesh.tensor_ranks == 1, "the .grad of ", piece.spec().name,
          " cannot be used under tensor parallelism; use gradient_clipping, or utils.safe_get_full_grad and "
          "safe_set_full_grad");
  // A copy that the script no longer refers to is given up, so a loop over all gradients holds only one.
  std::erase_if(lent_, [&](const auto& loan) {
    const bool is_unused = loan.second.storage().use_count() == 1;
    if (is_unused || loan.first == &piece) keep_edits(*loan.first, loan.second);
    return is_unused;
  });
  collect();
  passes_.wait();
  const size_t unit = model_.unit_of(piece);
  at::Tensor whole;
  if (mesh.shards == 1 && agreed_ && passes_.has_complete_gradients(unit)) {
    whole = piece.read(zero::kGradient, piece.range()).view(piece.spec().shape);
  } else {
    if (!passes_.has_gradients(unit)) passes_.open_gradients(unit);
    passes_.complete_gradients();
    whole = zero::collect_whole(model_, piece, zero::kGradient);
  }
  return lent_.try_emplace(&piece, whole.div_(factor())).first->second.detach();
}

// A value that has not been edited keeps its bits, so that reading a gradient changes nothing.
void Gradients::keep_edits(const zero::Piece& piece, const at::Tensor& whole) {
  for (const layout::Range chunk : layout::chunks_of(piece.range())) {
    const at::Tensor sums = piece.read(zero::kGradient, chunk);
    const at::Tensor values = whole.view(-1).slice(0, chunk.begin, chunk.end);
    const at::Tensor unchanged = sums.div(factor()) == values;
    if (unchanged.all().item<bool>()) continue;
    piece.write(zero::kGradient, chunk, at::where(unchanged, sums, values * factor()));
    piece.parameter().mark_used();
  }
}

void Gradients::assign(const zero::Piece& piece, const at::Tensor& values) {
  if (!values.defined()) return is_visible(piece) ? drop(piece) : void();
  require(model_.policy().mesh.tensor_ranks == 1, "the .grad of ", piece.spec().name,
          " cannot be assigned under tensor parallelism; use utils.safe_set_full_grad");
  require(values.sizes() == at::IntArrayRef(piece.spec().shape), piece.spec().name, " has the shape ",
          at::IntArrayRef(piece.spec().shape), ", but was assigned a .grad of the shape ", values.sizes());
  const auto loan = lent_.find(&piece);
  if (loan != lent_.end() && values.is_set_to(loan->second)) return;  // As after `p.grad *= 2`.
  drop(piece);
  assigned_[&piece] = values;
}

void Gradients::drop(const zero::Piece& piece) {
  const at::NoGradGuard no_graph;
  passes_.wait();
  piece.change_gradient([](const at::Tensor& sums) { sums.zero_(); });
  piece.parameter().value().mutable_grad().reset();
  piece.parameter().take_used();
  lent_.erase(&piece);
  assigned_.erase(&piece);
  dropped_.insert(&piece);
  ++generations_[model_.index_of(piece)];
}

void Gradients::take_back() {
  if (lent_.empty() && assigned_.empty()) return;
  const at::NoGradGuard no_graph;
  passes_.wait();
  for (const auto& [piece, whole] : std::exchange(lent_, {})) keep_edits(*piece, whole);
  for (const auto& [piece, values] : std::exchange(assigned_, {})) {
    has_sums_ = true;
    piece->parameter().gradient_sink().add_(values.to(accelerator::device()),
                                            factor() / model_.world().size());
  }
}

}  // namespace shoal::engine
