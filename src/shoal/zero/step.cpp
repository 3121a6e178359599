#include "shoal/zero/step.h"

#include <cmath>

#include "shoal/accelerator/device.h"
#include "shoal/base/parallel.h"
#include "shoal/comm/numbers.h"
#include "shoal/layout/balance.h"
#include "shoal/layout/shares.h"
#include "shoal/optim/elementwise.h"
#include "shoal/zero/regroup.h"

namespace shoal::zero {
namespace {

// A rank holds about this many elements of whole matrices at once, or one matrix if that is more.
constexpr int64_t kWindowElements = 1 << 23;

// A parameter whose direction is in its gradient's place, and is yet to be shaped and applied.
struct Pending {
  Piece* piece;
  kernels::Descend descent;
};

struct Measured {
  const Piece* piece;
  Field field;
};

// This rank's share of each whole tensor's sum of squares, for one wait on the device. An element counts on
// the first rank that holds it, and a frozen tensor not at all.
std::vector<double> shares_of_squares(const ShardedModel& model, const std::vector<Measured>& tensors) {
  const layout::Mesh& mesh = model.policy().mesh;
  const int rank = model.world().rank();
  const at::Tensor sums =
      at::zeros({std::ssize(tensors)}, at::device(accelerator::device()).dtype(at::kDouble));
  for (int64_t i = 0; i < std::ssize(tensors) && mesh.replica_of(rank) == 0; ++i) {
    const Piece& piece = *tensors[i].piece;
    if (!piece.spec().trainable) continue;
    for (const layout::Range run :
         layout::first_held(piece.spec(), mesh.tensor_rank_of(rank), piece.range())) {
      for (const layout::Range chunk : layout::chunks_of(run)) {
        optim::add_squares(piece.acquire(tensors[i].field, chunk), sums[i]);
      }
    }
  }
  const at::Tensor on_host = sums.cpu();
  return {on_host.data_ptr<double>(), on_host.data_ptr<double>() + on_host.numel()};
}

std::vector<double> shares_of_squares(const ShardedModel& model, Field field) {
  std::vector<Measured> tensors;
  for (const Piece& piece : model.pieces()) tensors.push_back({&piece, field});
  return shares_of_squares(model, tensors);
}

void apply(const Piece& piece, const kernels::Formula& formula, float gradient_scale) {
  for (const layout::Range chunk : layout::chunks_of(piece.range())) {
    optim::Values values{.master = piece.acquire(kMaster, chunk)};
    for (size_t i = 0; i < piece.state_names().size(); ++i) {
      values.state.push_back(piece.acquire(state_field(i), chunk));
    }
    const at::Tensor rounded =
        piece.dtype(kWeight) == DType::Fp32 ? at::Tensor() : piece.acquire(kWeight, chunk);
    optim::apply_formula(formula, gradient_scale, {piece.acquire(kGradient, chunk), values, values, rounded});
  }
}

void scale_by_trust(const ShardedModel& model, const optim::Optimizer& optimizer,
                    std::vector<Pending>& pending) {
  if (pending.empty()) return;
  std::vector<Measured> tensors;
  for (const Pending& item : pending) {
    tensors.insert(tensors.end(), {{item.piece, kMaster}, {item.piece, kGradient}});
  }
  std::vector<double> squares = shares_of_squares(model, tensors);
  comm::all_reduce_numbers<double>(model.world(), squares, comm::Reduction::Sum, "trust ratios");
  for (size_t i = 0; i < pending.size(); ++i) {
    pending[i].descent.rate *=
        static_cast<float>(optimizer.trust_ratio(std::sqrt(squares[2 * i]), std::sqrt(squares[2 * i + 1])));
  }
}

// Each matrix goes whole to one rank, and its result comes back to the pieces.
void orthogonalize_window(const ShardedModel& model, const optim::Optimizer& optimizer,
                          std::span<const Pending> window) {
  std::vector<double> costs;
  for (const Pending& item : window) costs.push_back(optimizer.orthogonalize_cost(item.piece->spec()));
  const std::vector<int> ranks = layout::balance(costs, model.world().size());
  std::vector<Request> requests;
  requests.reserve(window.size());
  for (size_t i = 0; i < window.size(); ++i) {
    requests.push_back({window[i].piece, kGradient, {0, window[i].piece->spec().whole_elements()}, ranks[i]});
  }
  const std::vector<at::Tensor> matrices = collect(model, requests);
  std::vector<size_t> mine;
  for (size_t i = 0; i < window.size(); ++i) {
    if (matrices[i].defined()) mine.push_back(i);
  }
  const auto work = [&](int64_t i) {
    optimizer.orthogonalize(window[mine[i]].piece->spec(), matrices[mine[i]]);
  };
  // A matrix to a thread beats sharing each small product, for as long as every thread gets one.
  const int64_t side_by_side =
      !accelerator::device().is_cpu() ? 0 : std::ssize(mine) / thread_count() * thread_count();
  parallel_for(side_by_side, work);
  for (int64_t i = side_by_side; i < std::ssize(mine); ++i) work(i);
  distribute(model, requests, matrices);
}

void orthogonalize(const ShardedModel& model, const optim::Optimizer& optimizer,
                   std::vector<Pending>& pending) {
  // Matrices of like cost share a window, and a full window has the same number for each rank, so that none
  // idles.
  const auto order = [&](const Pending& item) {
    return std::pair(-optimizer.orthogonalize_cost(item.piece->spec()), item.piece);
  };
  std::sort(pending.begin(), pending.end(),
            [&](const Pending& a, const Pending& b) { return order(a) < order(b); });
  for (std::span<const Pending> rest = pending; !rest.empty();) {
    const int64_t per_rank =
        std::max<int64_t>(1, kWindowElements / rest.front().piece->spec().whole_elements());
    const size_t count = std::min<size_t>(rest.size(), per_rank * model.world().size());
    orthogonalize_window(model, optimizer, rest.first(count));
    rest = rest.subspan(count);
  }
}

void update(ShardedModel& model, const GradientSurvey& survey, const optim::Optimizer& optimizer,
            const optim::Schedule::Values& now) {
  std::vector<Pending> to_orthogonalize, to_scale;
  for (Piece* piece : survey.used) {
    const optim::Rule rule = optimizer.rule(piece->spec(), now, ++piece->steps);
    apply(*piece, rule.formula, survey.gradient_scale);
    if (rule.shaping == optim::Shaping::Orthogonalize) to_orthogonalize.push_back({piece, rule.descent});
    if (rule.shaping == optim::Shaping::TrustRatio) to_scale.push_back({piece, rule.descent});
  }
  orthogonalize(model, optimizer, to_orthogonalize);
  scale_by_trust(model, optimizer, to_scale);
  for (const auto* shaped : {&to_orthogonalize, &to_scale}) {
    for (const Pending& item : *shaped) apply(*item.piece, item.descent, 1);
  }
}

}  // namespace

GradientSurvey survey_gradients(ShardedModel& model, double loss_scale, double max_norm) {
  const std::span<Piece> pieces = model.pieces();
  // Each parameter's sum of squares, and then each one's users.
  std::vector<double> findings = shares_of_squares(model, kGradient);
  for (const Piece& piece : pieces) findings.push_back(piece.parameter().take_used() ? 1 : 0);
  comm::all_reduce_numbers<double>(model.world(), findings, comm::Reduction::Sum, "gradient norm");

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
  survey.gradient_scale = static_cast<float>(1 / (loss_scale * excess));
  return survey;
}

void finish_step(ShardedModel& model, const GradientSurvey& survey, const optim::Optimizer& optimizer,
                 const optim::Schedule::Values& now) {
  if (!survey.non_finite) update(model, survey, optimizer, now);
  for (ShardedModel::Unit& unit : model.units()) {
    for (FlatBuffer& buffer : unit) {
      buffer.discard_gradients();
      if (buffer.trainable() && !survey.non_finite) buffer.mark_stale();
    }
  }
}

std::optional<std::string> find_diverged(const ShardedModel& model) {
  std::vector<double> squares = shares_of_squares(model, kMaster);
  comm::all_reduce_numbers<double>(model.world(), squares, comm::Reduction::Sum, "checking the weights");
  for (size_t i = 0; i < squares.size(); ++i) {
    if (!std::isfinite(squares[i])) return model.pieces()[i].spec().name;
  }
  return std::nullopt;
}

}  // namespace shoal::zero
