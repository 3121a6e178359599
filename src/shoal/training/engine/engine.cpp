#include "shoal/training/engine/engine.h"

#include <ATen/core/grad_mode.h>

#include <unordered_map>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/ops/markers.h"
#include "shoal/core/error.h"
#include "shoal/training/zero/regroup.h"

namespace shoal::engine {
namespace {

using Kind = zero::Field::Kind;

void assign_in_chunks(const zero::Piece& piece, const at::Tensor& flat_share) {
  for (const layout::Range chunk : layout::chunks_of(piece.range())) {
    piece.assign(chunk, flat_share.slice(0, chunk.begin, chunk.end));
  }
}

// Gives the masters every value of the weight that is not their own rounding.
void follow_weight(const zero::Piece& piece) {
  std::vector<zero::Field> masters = {zero::kMaster};
  const auto ahead = std::ranges::find(piece.state_names(), zero::kNextMaster);
  if (ahead != piece.state_names().end())
    masters.push_back(zero::state_field(ahead - piece.state_names().begin()));
  for (const layout::Range chunk : layout::chunks_of(piece.range())) {
    const at::Tensor weight = piece.read(zero::kWeight, chunk);
    const at::Tensor unchanged = piece.read(zero::kMaster, chunk).to(weight.dtype()) == weight;
    if (unchanged.all().item<bool>()) continue;
    for (const zero::Field field : masters) {
      piece.write(field, chunk, at::where(unchanged, piece.read(field, chunk), weight.to(at::kFloat)));
    }
  }
}

}  // namespace

Engine::Engine(const std::vector<std::string>& unit_names, const std::vector<Member>& members,
               const config::TrainSettings& settings, optim::Optimizer optimizer, const zero::Groups& groups,
               int64_t steps_per_epoch)
    : max_gradient_norm_(settings.max_grad_norm),
      scaler_(settings.loss_scale),
      optimizer_(std::move(optimizer)),
      model_(adopt(unit_names, members), zero::Policy::from(settings, groups.world->size()), optimizer_,
             groups),
      stepper_(model_, optimizer_, steps_per_epoch),
      passes_(model_, settings.prefetch),
      gradients_(model_, passes_, scaler_) {
  load(members);
}

std::vector<nn::UnitSpec> Engine::adopt(const std::vector<std::string>& unit_names,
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
              passes_.open_gradients(unit);
            }));
    ++resting_[member.unit];
  }
  return units;
}

void Engine::load(const std::vector<Member>& members) {
  std::unordered_map<const ops::Parameter*, zero::Piece*> pieces;
  for (zero::Piece& piece : model_.pieces()) pieces[&piece.parameter()] = &piece;
  for (size_t i = 0; i < size(); ++i) {
    Slot& slot = slots_[i];
    slot.piece = pieces.at(&parameters_[i]);
    slot.home = tensor(i).variable_data();
    slot.version = tensor(i)._version();
    const at::Tensor original = std::exchange(slot.original, {});
    assign_in_chunks(*slot.piece, (members[i].stowed ? members[i].stowed->read() : original).reshape(-1));
  }
  publish_weights();
}

void Engine::set_groups(std::vector<optim::Group> groups) {
  passes_.wait();
  optimizer_.set_groups(std::move(groups));
}

void Engine::expect(const optim::Schedule::Values& now) {
  passes_.wait();
  stepper_.expect(now, gradients_.factor_of_divided_loss());
}

StepResult Engine::step(const optim::Schedule::Values& now) {
  const at::NoGradGuard no_graph;
  for (size_t i = 0; i < size(); ++i) {
    require(!slots_[i].lent, "cannot step while ", piece(i).spec().name,
            " is gathered; leave zero.GatheredParameters first");
    require(slots_[i].required_gradient || !tensor(i).grad().defined(), piece(i).spec().name,
            " was frozen at initialize, so it has no optimizer state. Make it trainable before that, and "
            "freeze it afterwards for as long as you like");
  }
  passes_.abandon();
  settle();
  gradients_.complete();
  const zero::GradientSurvey survey = stepper_.survey(gradients_.factor(), max_gradient_norm_);
  stepper_.finish(survey, now);
  gradients_.forget();
  passes_.refresh_weights();
  last_non_finite_ = survey.non_finite.value_or("");
  scaler_.update(survey.non_finite.has_value());
  if (survey.non_finite) return {survey.norm, survey.non_finite};

  // So that autograd refuses a graph from before the step, as it would with a plain optimizer.
  for (const zero::Piece* used : survey.used) used->parameter().value().unsafeGetTensorImpl()->bump_version();
  for (size_t i = 0; i < size(); ++i) slots_[i].version = tensor(i)._version();
  return {survey.norm};
}

void Engine::refuse_endless_skips() const {
  scaler_.refuse_endless_skips(last_non_finite_, model_.policy().dtype);
}

void Engine::discard_gradients() {
  passes_.wait();
  for (size_t i = 0; i < size(); ++i) tensor(i).mutable_grad().reset();
  stepper_.discard_gradients();
  gradients_.forget();
}

void Engine::show_pending_updates(bool shown) {
  settle();
  if (stepper_.show_pending_updates(shown)) passes_.refresh_weights();
}

void Engine::apply_pending_updates() {
  settle();
  stepper_.apply_pending_updates();
  passes_.refresh_weights();
}

at::Tensor Engine::read(size_t index, zero::Field field, bool whole) {
  const at::NoGradGuard no_graph;
  const zero::Piece& own = piece(index);
  if (!own.spec().trainable && field.kind != Kind::Master) return {};
  passes_.wait();
  notice_edits(index);
  if (field.kind == Kind::Gradient) {
    whole ? gradients_.complete() : gradients_.take_back();
    if (!passes_.has_gradients(unit_of(index))) return {};
  }
  if (field.kind == Kind::Master) field = own.spec().trainable ? zero::kCompleteMaster : zero::kWeight;
  const at::Tensor values =
      (whole ? collect_whole(model_, own, field) : own.read(field, own.range())).to(at::kFloat);
  return field.kind == Kind::Gradient ? values.div_(gradients_.factor()) : values;
}

void Engine::write(size_t index, zero::Field field, const at::Tensor& values, bool whole) {
  const at::NoGradGuard no_graph;
  const zero::Piece& own = piece(index);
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
  passes_.wait();
  if (field.kind == Kind::Master) {
    own.assign(own.range(), part);
    stepper_.drop_pending_updates(own);
    return publish_unit(unit_of(index));
  }
  if (field.kind == Kind::Gradient) {
    whole ? gradients_.complete() : gradients_.take_back();
    require(passes_.has_gradients(unit_of(index)), spec.name,
            " has no gradient now; set it between backward and step");
    part = part.to(at::kFloat) * gradients_.factor();
    own.parameter().mark_used();
  }
  own.write(field, own.range(), part);
}

at::Tensor Engine::collect_weight(size_t index, int rank) {
  const at::NoGradGuard no_graph;
  passes_.wait();
  notice_edits(index);
  return collect_whole(model_, piece(index), zero::kCompleteWeight, rank);
}

at::Tensor Engine::lend(size_t index) {
  if (!releases_weights()) return {};
  const c10::InferenceMode for_any_use(false);
  passes_.wait();
  if (piece(index).keeps_weight()) notice_edits(index);
  const at::Tensor whole =
      collect_whole(model_, piece(index), passes_.is_under_way() ? zero::kWeight : zero::kCompleteWeight);
  slots_[index].lent = true;
  passes_.set_lent(unit_of(index), --resting_[unit_of(index)] == 0);
  return zero::share_of(piece(index).spec().split, whole);
}

void Engine::take_back(size_t index) {
  Slot& slot = slots_.at(index);
  slot.lent = false;
  slot.version = tensor(index)._version();
  // A unit that is in use may have been entered without a gather.
  if (resting_[slot.unit]++ > 0) return;
  passes_.set_lent(slot.unit, false);
  passes_.refresh_weights();
}

void Engine::edit(size_t index, const at::Tensor& weights) {
  passes_.wait();
  absorb(index, weights);
  publish_unit(unit_of(index));
}

void Engine::absorb(size_t index, const at::Tensor& weights) {
  const at::NoGradGuard no_graph;
  const zero::Piece& own = piece(index);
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
  stepper_.drop_pending_updates(own);
}

// The caller may change kept weights in place, as load_state_dict does, or give a tensor other data.
void Engine::notice_edits(size_t index) {
  Slot& slot = slots_[index];
  const at::Tensor& own = tensor(index);
  if (slot.lent) return;
  const bool moved = !own.is_alias_of(slot.home);
  if (moved) {
    require(
        slot.piece->keeps_weight() && own.sizes() == slot.home.sizes() && own.dtype() == slot.home.dtype() &&
            own.device() == slot.home.device(),
        slot.piece->spec().name,
        " no longer points at the engine's memory. Cast, move and resize a model before initialize, and at "
        "stage 3 change weights inside zero.GatheredParameters with a modifier_rank");
    own.set_data(slot.home.copy_(own.detach()));
  }
  const bool changed = std::exchange(slot.version, own._version()) != own._version();
  if (!slot.piece->keeps_weight() || !slot.piece->has_master()) return;
  if (moved || changed) {
    absorb(index, own);
  } else if (slot.has_untracked_alias) {
    follow_weight(*slot.piece);
  }
}

void Engine::settle() {
  passes_.wait();
  for (size_t i = 0; i < size(); ++i) notice_edits(i);
}

void Engine::publish_weights() {
  for (zero::ShardedModel::Unit& unit : model_.units()) {
    for (zero::FlatBuffer& buffer : unit) buffer.mark_stale();
  }
  passes_.refresh_weights();
}

void Engine::publish_unit(size_t unit) {
  for (zero::FlatBuffer& buffer : model_.units()[unit]) buffer.mark_stale();
  passes_.refresh_weights();
}

}  // namespace shoal::engine
