#include "shoal/training/engine/engine.h"

#include <ATen/core/grad_mode.h>

#include <unordered_map>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/ops/markers.h"
#include "shoal/core/error.h"
#include "shoal/training/zero/gather_full.h"

namespace shoal::engine {
namespace {

using Kind = zero::Field::Kind;

void assign_in_chunks(const zero::ParamShard& shard, const at::Tensor& flat_share) {
  for (const layout::Range chunk : layout::chunks_of(shard.range())) {
    shard.assign(chunk, flat_share.slice(0, chunk.begin, chunk.end));
  }
}

// Gives the masters every value of the weight that is not their own rounding.
void follow_weight(const zero::ParamShard& shard) {
  std::vector<zero::Field> masters = {zero::kMaster};
  const auto ahead = std::ranges::find(shard.state_names(), zero::kNextMaster);
  if (ahead != shard.state_names().end())
    masters.push_back(zero::state_field(ahead - shard.state_names().begin()));
  for (const layout::Range chunk : layout::chunks_of(shard.range())) {
    const at::Tensor weight = shard.read(zero::kWeight, chunk);
    const at::Tensor unchanged = shard.read(zero::kMaster, chunk).to(weight.dtype()) == weight;
    if (unchanged.all().item<bool>()) continue;
    for (const zero::Field field : masters) {
      shard.write(field, chunk, at::where(unchanged, shard.read(field, chunk), weight.to(at::kFloat)));
    }
  }
}

}  // namespace

TrainEngine::TrainEngine(const std::vector<std::string>& unit_names, const std::vector<Member>& members,
                         const config::TrainSettings& settings, optim::Optimizer optimizer,
                         const zero::Groups& groups, int64_t steps_per_epoch)
    : max_gradient_norm_(settings.max_grad_norm),
      scaler_(settings.loss_scale),
      optimizer_(std::move(optimizer)),
      model_(adopt(unit_names, members), zero::Policy::from(settings, groups.world->size()), optimizer_,
             groups),
      zero_optimizer_(model_, optimizer_, steps_per_epoch),
      coordinator_(model_, settings.prefetch),
      gradients_(model_, coordinator_, scaler_) {
  load(members);
}

std::vector<nn::UnitSpec> TrainEngine::adopt(const std::vector<std::string>& unit_names,
                                             const std::vector<Member>& members) {
  std::vector<nn::UnitSpec> units;
  units.reserve(unit_names.size());
  for (const std::string& name : unit_names) units.push_back({name});
  resting_.resize(units.size());
  for (const Member& member : members) {
    member.tensor.mutable_grad().reset();
    slots_.push_back({member.unit, member.tensor.requires_grad(), member.tensor.variable_data()});
    units.at(member.unit)
        .parameters.push_back(
            &parameters_.emplace_back(member.spec, member.tensor, [this, unit = member.unit] {
              // Its graph may have gone through no unit.
              if (ops::in_backward()) gradients_.begin_backward();
              coordinator_.open_gradients(unit);
            }));
    ++resting_[member.unit];
  }
  return units;
}

void TrainEngine::load(const std::vector<Member>& members) {
  std::unordered_map<const ops::Parameter*, zero::ParamShard*> param_shards;
  for (zero::ParamShard& shard : model_.param_shards()) param_shards[&shard.parameter()] = &shard;
  for (size_t i = 0; i < size(); ++i) {
    Slot& slot = slots_[i];
    slot.shard = param_shards.at(&parameters_[i]);
    slot.home = tensor(i).variable_data();
    slot.version = tensor(i)._version();
    const at::Tensor original = std::exchange(slot.original, {});
    assign_in_chunks(*slot.shard, (members[i].stowed ? members[i].stowed->read() : original).reshape(-1));
  }
  publish_weights();
}

void TrainEngine::set_groups(std::vector<optim::Group> groups) {
  coordinator_.wait();
  optimizer_.set_groups(std::move(groups));
}

void TrainEngine::expect(const optim::Schedule::Values& now) {
  coordinator_.wait();
  zero_optimizer_.expect(now, gradients_.factor_of_divided_loss());
}

StepResult TrainEngine::step(const optim::Schedule::Values& now) {
  const at::NoGradGuard no_graph;
  for (size_t i = 0; i < size(); ++i) {
    require(!slots_[i].lent, "cannot step while ", shard(i).spec().name,
            " is gathered; leave zero.GatheredParameters first");
    require(slots_[i].required_gradient || !tensor(i).grad().defined(), shard(i).spec().name,
            " was frozen at initialize, so it has no optimizer state. Make it trainable before that, and "
            "freeze it afterwards for as long as you like");
  }
  coordinator_.abandon();
  settle();
  gradients_.complete();
  const zero::GradientStats gradient_stats =
      zero_optimizer_.gradient_stats(gradients_.factor(), max_gradient_norm_);
  zero_optimizer_.finish(gradient_stats, now);
  gradients_.forget();
  coordinator_.refresh_weights();
  last_non_finite_ = gradient_stats.non_finite.value_or("");
  scaler_.update(gradient_stats.non_finite.has_value());
  if (gradient_stats.non_finite) return {gradient_stats.norm, gradient_stats.non_finite};

  // So that autograd refuses a graph from before the step, as it would with a plain optimizer.
  for (const zero::ParamShard* used : gradient_stats.used)
    used->parameter().value().unsafeGetTensorImpl()->bump_version();
  for (size_t i = 0; i < size(); ++i) slots_[i].version = tensor(i)._version();
  return {gradient_stats.norm};
}

void TrainEngine::refuse_endless_skips() const {
  scaler_.refuse_endless_skips(last_non_finite_, model_.policy().dtype);
}

void TrainEngine::discard_gradients() {
  coordinator_.wait();
  for (size_t i = 0; i < size(); ++i) tensor(i).mutable_grad().reset();
  zero_optimizer_.discard_gradients();
  gradients_.forget();
}

void TrainEngine::show_pending_updates(bool shown) {
  settle();
  if (zero_optimizer_.show_pending_updates(shown)) coordinator_.refresh_weights();
}

void TrainEngine::apply_pending_updates() {
  settle();
  zero_optimizer_.apply_pending_updates();
  coordinator_.refresh_weights();
}

at::Tensor TrainEngine::read(size_t index, zero::Field field, bool whole) {
  const at::NoGradGuard no_graph;
  const zero::ParamShard& own = shard(index);
  if (!own.spec().trainable && field.kind != Kind::Master) return {};
  coordinator_.wait();
  notice_edits(index);
  if (field.kind == Kind::Gradient) {
    whole ? gradients_.complete() : gradients_.take_back();
    if (!coordinator_.has_gradients(unit_of(index))) return {};
  }
  if (field.kind == Kind::Master) field = own.spec().trainable ? zero::kCompleteMaster : zero::kWeight;
  const at::Tensor values =
      (whole ? gather_full_tensor(model_, own, field) : own.read(field, own.range())).to(at::kFloat);
  return field.kind == Kind::Gradient ? values.div_(gradients_.factor()) : values;
}

void TrainEngine::write(size_t index, zero::Field field, const at::Tensor& values, bool whole) {
  const at::NoGradGuard no_graph;
  const zero::ParamShard& own = shard(index);
  const layout::TensorSpec& spec = own.spec();
  require(spec.trainable || field.kind == Kind::Master, spec.name, " is frozen, so it has only a weight");
  const int64_t wanted = whole ? spec.whole_elements() : own.range().size();
  require(values.numel() == wanted, whole ? "" : "this rank's piece of ", spec.name, " has ", wanted,
          " values, but ", values.numel(), " were given");
  at::Tensor part = values.detach();
  if (whole) {
    part = zero::share_of(spec.split, part.reshape(spec.whole_shape()))
               .reshape(-1)
               .slice(0, own.range().begin, own.range().end);
  }
  coordinator_.wait();
  if (field.kind == Kind::Master) {
    own.assign(own.range(), part);
    zero_optimizer_.drop_pending_updates(own);
    return publish_unit(unit_of(index));
  }
  if (field.kind == Kind::Gradient) {
    whole ? gradients_.complete() : gradients_.take_back();
    require(coordinator_.has_gradients(unit_of(index)), spec.name,
            " has no gradient now; set it between backward and step");
    part = part.to(at::kFloat) * gradients_.factor();
    own.parameter().mark_used();
  }
  own.write(field, own.range(), part);
}

at::Tensor TrainEngine::collect_weight(size_t index, int rank) {
  const at::NoGradGuard no_graph;
  coordinator_.wait();
  notice_edits(index);
  return gather_full_tensor(model_, shard(index), zero::kCompleteWeight, rank);
}

at::Tensor TrainEngine::lend(size_t index) {
  if (!releases_weights()) return {};
  const c10::InferenceMode for_any_use(false);
  coordinator_.wait();
  if (shard(index).keeps_weight()) notice_edits(index);
  const at::Tensor whole = gather_full_tensor(
      model_, shard(index), coordinator_.is_under_way() ? zero::kWeight : zero::kCompleteWeight);
  slots_[index].lent = true;
  coordinator_.set_lent(unit_of(index), --resting_[unit_of(index)] == 0);
  return zero::share_of(shard(index).spec().split, whole);
}

void TrainEngine::take_back(size_t index) {
  Slot& slot = slots_.at(index);
  slot.lent = false;
  slot.version = tensor(index)._version();
  // A unit that is in use may have been entered without a gather.
  if (resting_[slot.unit]++ > 0) return;
  coordinator_.set_lent(slot.unit, false);
  coordinator_.refresh_weights();
}

void TrainEngine::edit(size_t index, const at::Tensor& weights) {
  coordinator_.wait();
  absorb(index, weights);
  publish_unit(unit_of(index));
}

void TrainEngine::absorb(size_t index, const at::Tensor& weights) {
  const at::NoGradGuard no_graph;
  const zero::ParamShard& own = shard(index);
  const at::Tensor flat = weights.detach().reshape(-1);
  for (const layout::Range chunk : layout::chunks_of(own.range())) {
    at::Tensor values = flat.slice(0, chunk.begin, chunk.end).to(accelerator::device());
    if (own.has_master()) {
      // The caller may have started from the weights with pending updates, or from those without.
      const at::Tensor master = own.read(zero::kCompleteMaster, chunk);
      at::Tensor unchanged = master.to(values.dtype()) == values;
      if (own.defers_updates()) unchanged |= own.read(zero::kMaster, chunk).to(values.dtype()) == values;
      values = at::where(unchanged, master, values.to(at::kFloat));
    }
    own.assign(chunk, values.clone());
  }
  zero_optimizer_.drop_pending_updates(own);
}

// The caller may change kept weights in place, as load_state_dict does, or give a tensor other data.
void TrainEngine::notice_edits(size_t index) {
  Slot& slot = slots_[index];
  const at::Tensor& own = tensor(index);
  if (slot.lent) return;
  const bool moved = !own.is_alias_of(slot.home);
  if (moved) {
    require(
        slot.shard->keeps_weight() && own.sizes() == slot.home.sizes() && own.dtype() == slot.home.dtype() &&
            own.device() == slot.home.device(),
        slot.shard->spec().name,
        " no longer points at the engine's memory. Cast, move and resize a model before initialize, and at "
        "stage 3 change weights inside zero.GatheredParameters with a modifier_rank");
    own.set_data(slot.home.copy_(own.detach()));
  }
  const bool changed = std::exchange(slot.version, own._version()) != own._version();
  if (!slot.shard->keeps_weight() || !slot.shard->has_master()) return;
  if (moved || changed) {
    absorb(index, own);
  } else if (slot.has_untracked_alias) {
    follow_weight(*slot.shard);
  }
}

void TrainEngine::settle() {
  coordinator_.wait();
  for (size_t i = 0; i < size(); ++i) notice_edits(i);
}

void TrainEngine::publish_weights() {
  for (zero::ShardedModel::Unit& unit : model_.units()) {
    for (zero::FlatBuffer& buffer : unit) buffer.mark_stale();
  }
  coordinator_.refresh_weights();
}

void TrainEngine::publish_unit(size_t unit) {
  for (zero::FlatBuffer& buffer : model_.units()[unit]) buffer.mark_stale();
  coordinator_.refresh_weights();
}

}  // namespace shoal::engine
