#include "shoal/checkpoint/optimizer_state.h"

#include <algorithm>

#include "shoal/base/log.h"
#include "shoal/checkpoint/tensor_file.h"
#include "shoal/layout/shares.h"

namespace shoal::checkpoint {
namespace {

std::string stored_name(const zero::Piece& piece, size_t state) {
  return state_tensor_name(piece.spec().name, piece.state_names()[state]);
}

// ZenFlow's own state may be missing: it then starts a new interval.
bool holds_state_of(const std::optional<hub::WeightFiles>& files, const zero::Piece& piece) {
  for (size_t i = 0; i < piece.rule_states(); ++i) {
    const hub::StoredTensor* stored = files ? files->find(stored_name(piece, i)) : nullptr;
    if (stored == nullptr || stored->shape != piece.spec().whole_shape()) return false;
  }
  return true;
}

// An engine may have trained before it loads.
void forget_updates(zero::Piece& piece) {
  if (std::exchange(piece.steps, 0) == 0) return;
  for (size_t i = 0; i < piece.rule_states(); ++i) {
    for (const layout::Range chunk : layout::chunks_of(piece.range())) {
      piece.write(zero::state_field(i), chunk, at::zeros({chunk.size()}));
    }
  }
}

}  // namespace

TensorSet optimizer_tensors(const zero::ShardedModel& model) {
  TensorSet set{.stem = kOptimizerStem};
  int64_t bytes = 0;
  for (const zero::Piece& piece : model.pieces()) {
    for (size_t i = 0; i < piece.state_names().size(); ++i) {
      set.tensors.push_back({stored_name(piece, i), &piece, zero::state_field(i), DType::Fp32});
      bytes += piece.spec().whole_elements() * bytes_of(DType::Fp32);
    }
  }
  // Enough files to share the writing and checking evenly among the ranks.
  set.max_file_bytes =
      std::clamp<int64_t>(bytes / (2 * model.world().size()), int64_t{1} << 26, int64_t{1} << 32);
  return set;
}

Json update_counts(const zero::ShardedModel& model) {
  Json counts = Json::object();
  for (const zero::Piece& piece : model.pieces()) {
    if (piece.spec().trainable) counts[piece.spec().name] = piece.steps;
  }
  return counts;
}

void load_optimizer_state(zero::ShardedModel& model, const fs::path& folder, const Json& counts) {
  std::optional<hub::WeightFiles> files;  // Plain SGD saves none.
  if (fs::exists(folder / concat(kOptimizerStem, ".safetensors")) ||
      fs::exists(folder / hub::weight_index_name(kOptimizerStem))) {
    files.emplace(folder, kOptimizerStem);
  }
  std::vector<std::string> afresh;
  for (zero::Piece& piece : model.pieces()) {
    if (!piece.spec().trainable) continue;
    if (!counts.contains(piece.spec().name) || !holds_state_of(files, piece)) {
      afresh.push_back(piece.spec().name);
      forget_updates(piece);
      continue;
    }
    piece.steps = counts[piece.spec().name];
    for (size_t i = 0; i < piece.state_names().size(); ++i) {
      if (files->find(stored_name(piece, i)) == nullptr) continue;
      for (const layout::Range chunk : layout::chunks_of(piece.range())) {
        piece.write(zero::state_field(i), chunk,
                    read_runs(*files, stored_name(piece, i), layout::whole_runs(piece.spec(), chunk)));
      }
    }
  }
  if (afresh.empty()) return;
  log_warning(folder, " has no optimizer state for ", afresh.size(), " tensors, such as ", afresh.front(),
              "; theirs starts from zero");
}

}  // namespace shoal::checkpoint
