#include "shoal/zero/sharded_model.h"

#include <algorithm>

namespace shoal::zero {

ShardedModel::ShardedModel(std::span<const UnitSpec> units, const Policy& policy,
                           const optim::Optimizer& optimizer, const Groups& groups)
    : policy_(policy), world_(groups.world), units_(units.size()) {
  for (size_t unit = 0; unit < units.size(); ++unit) {
    for (const bool trainable : {true, false}) {
      std::vector<ops::Parameter*> members = units[unit].parameters;
      std::erase_if(members, [&](const ops::Parameter* member) { return member->trainable() != trainable; });
      if (members.empty()) continue;
      FlatBuffer& buffer = units_[unit].emplace_back(units[unit].name + (trainable ? "" : " (frozen)"),
                                                     members, policy, groups);
      for (size_t i = 0; i < members.size(); ++i) {
        pieces_.emplace_back(
            *members[i], buffer, i, world_->rank(),
            trainable ? optimizer.state_names(members[i]->spec()) : std::vector<std::string>());
      }
    }
  }
}

void ShardedModel::load(const WeightSource& source) {
  for (const Piece& piece : pieces_) {
    for (const layout::Range chunk : layout::chunks_of(piece.range())) {
      piece.assign(chunk, source(piece.spec(), chunk));
    }
  }
  for (Unit& unit : units_) {
    for (FlatBuffer& buffer : unit) buffer.mark_stale();
  }
}

}  // namespace shoal::zero
