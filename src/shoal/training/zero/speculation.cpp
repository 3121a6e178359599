#include "shoal/training/zero/speculation.h"

#include <algorithm>

#include "shoal/core/log.h"
#include "shoal/core/parallel.h"
#include "shoal/training/zero/update.h"

namespace shoal::zero {
namespace {

// None are set aside if the training thread is left with updates of its own.
double worker_core_share(const ShardedModel& model) {
  const auto waits = [](const Piece& piece) {
    return piece.spec().trainable && piece.update_device().is_cpu() && piece.spares().empty();
  };
  return std::ranges::any_of(model.pieces(), waits) ? 0 : 0.8;
}

std::vector<uint64_t> versions_of_inputs(const Piece& piece) {
  const Operands operands = in_place(piece);
  std::vector<uint64_t> versions = {operands.gradient->version()};
  for (const Store* store : operands.before) versions.push_back(store->version());
  return versions;
}

// A formula is nothing but floats.
bool same_bits(const kernels::Formula& one, const kernels::Formula& other) {
  const auto bytes = [](const auto& kind) {
    return std::as_bytes(std::span<const std::decay_t<decltype(kind)>>(&kind, 1));
  };
  return one.index() == other.index() && std::ranges::equal(std::visit(bytes, one), std::visit(bytes, other));
}

}  // namespace

Speculation::Speculation(ShardedModel& model, const optim::Optimizer& optimizer)
    : model_(model),
      optimizer_(optimizer),
      guesses_(model.pieces().size()),
      cores_(model.policy(), worker_core_share(model)),
      worker_(cores_) {
  if (std::ranges::all_of(model.pieces(), [](const Piece& piece) { return piece.spares().empty(); })) {
    log_warning("super_offload has no effect, since this optimizer cannot update a tensor before the step");
  }
}

void Speculation::expect(const optim::Schedule::Values& now, float gradient_scale) {
  abandon();
  expected_scale_ = gradient_scale;
  if (last_step_clipped_) return;
  for (const Piece& piece : model_.pieces()) {
    if (piece.spares().empty()) continue;
    guesses_[model_.index_of(piece)] = {optimizer_.rule(piece.spec(), now, piece.steps + 1)};
  }
}

void Speculation::start(Piece& piece) {
  if (std::optional<Guess>& guess = guesses_[model_.index_of(piece)]) {
    guess->versions = launch(piece, guess->rule, *expected_scale_);
  }
}

std::vector<uint64_t> Speculation::launch(const Piece& piece, const optim::Rule& rule, float gradient_scale) {
  Operands operands = in_place(piece);
  for (size_t i = 0; i < operands.after.size(); ++i) operands.after[i] = &piece.spares()[i];
  operands.weight = nullptr;
  worker_.start(update_visit(piece, operands, rule, gradient_scale));
  return versions_of_inputs(piece);
}

bool Speculation::was_right(const Piece& piece, const optim::Rule& rule) const {
  const std::optional<Guess>& guess = guesses_[model_.index_of(piece)];
  return guess && guess->versions == versions_of_inputs(piece) &&
         same_bits(guess->rule.formula, rule.formula);
}

std::vector<Piece*> Speculation::commit(std::span<Piece* const> pieces, const optim::Schedule::Values& now,
                                        float gradient_scale) {
  last_step_clipped_ = expected_scale_ && expected_scale_ != gradient_scale;
  if (last_step_clipped_) abandon();
  std::vector<Piece*> left, taken;
  double guessed_right = 0;
  // Backward's order, in which the worker finishes them.
  for (auto place = pieces.rbegin(); place != pieces.rend(); ++place) {
    Piece& piece = **place;
    const optim::Rule rule = optimizer_.rule(piece.spec(), now, piece.steps + 1);
    if (was_right(piece, rule)) {
      ++guessed_right;
    } else if (!piece.spares().empty() && cores_.worker_threads() > thread_count()) {
      launch(piece, rule, gradient_scale);
    } else {
      left.push_back(&piece);
      continue;
    }
    taken.push_back(&piece);
  }
  std::vector<Visit> installs;
  for (Piece* piece : taken) {
    ++piece->steps;
    const Operands operands = in_place(*piece);
    for (size_t i = 0; i < operands.before.size(); ++i) std::swap(*operands.before[i], piece->spares()[i]);
    installs.push_back(copy_over(piece->store(kWeight), piece->store(kMaster)));
  }
  sweep(installs);
  share_kept_ = guessed_right / static_cast<double>(std::max<size_t>(1, pieces.size()));
  std::ranges::reverse(left);
  return left;
}

void Speculation::abandon() {
  worker_.skip_waiting();
  std::ranges::fill(guesses_, std::nullopt);
  expected_scale_.reset();
}

}  // namespace shoal::zero
