#include "shoal/training/engine/optimizer_state.h"

#include <algorithm>

#include "shoal/core/layout/shares.h"
#include "shoal/core/log.h"
#include "shoal/io/checkpoint/tensor_file.h"

namespace shoal::engine {
namespace {

// Nothing if the rule keeps no state, as plain SGD does not.
std::optional<hub::WeightFiles> open_state_files(const fs::path& folder) {
  if (!fs::exists(folder / concat(kOptimizerStem, ".safetensors")) &&
      !fs::exists(folder / hub::weight_index_name(kOptimizerStem))) {
    return std::nullopt;
  }
  return std::make_optional<hub::WeightFiles>(folder, kOptimizerStem);
}

bool holds(const std::optional<hub::WeightFiles>& files, const zero::Piece& piece, const std::string& state) {
  const hub::StoredTensor* stored =
      files ? files->find(state_tensor_name(piece.spec().name, state)) : nullptr;
  return stored != nullptr && stored->shape == piece.spec().whole_shape();
}

// ZenFlow's own state may be missing: it then starts a new interval.
bool holds_state_of(const std::optional<hub::WeightFiles>& files, const zero::Piece& piece) {
  return std::ranges::all_of(std::span(piece.state_names()).first(piece.rule_states()),
                             [&](const std::string& state) { return holds(files, piece, state); });
}

zero::StateSource source_of(const std::optional<hub::WeightFiles>& files) {
  return [&files](const zero::Piece& piece, const std::string& state, layout::Range part) {
    if (!holds(files, piece, state)) return at::Tensor();
    return checkpoint::read_runs(*files, state_tensor_name(piece.spec().name, state),
                                 layout::whole_runs(piece.spec(), part));
  };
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
    const auto add = [&](const std::string& state, zero::Field field) {
      set.tensors.push_back({state_tensor_name(piece.spec().name, state), &piece, field, DType::Fp32});
      bytes += piece.spec().whole_elements() * bytes_of(DType::Fp32);
    };
    for (size_t i = 0; i < piece.state_names().size(); ++i) add(piece.state_names()[i], zero::state_field(i));
    if (piece.defers_updates()) add(zero::kTrainingMaster, zero::kMaster);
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

void load_optimizer_state(zero::ShardedModel& model, zero::Stepper& stepper, const fs::path& folder,
                          const Json& state, bool same_rule) {
  const Json counts = same_rule ? state.at("update_counts") : Json::object();
  const std::optional<hub::WeightFiles> files = open_state_files(folder);
  const zero::StateSource read = source_of(files);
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
      for (const layout::Range chunk : layout::chunks_of(piece.range())) {
        const at::Tensor values = read(piece, piece.state_names()[i], chunk);
        if (values.defined()) piece.write(zero::state_field(i), chunk, values);
      }
    }
  }
  stepper.restore(same_rule ? state.value("stepper", Json()) : Json(), read);
  if (afresh.empty()) return;
  log_warning(folder, " has no optimizer state for ", afresh.size(), " tensors, such as ", afresh.front(),
              "; theirs starts from zero");
}

}  // namespace shoal::engine
