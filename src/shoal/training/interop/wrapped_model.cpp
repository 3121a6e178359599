#include "shoal/training/interop/wrapped_model.h"

#include <ATen/core/grad_mode.h>

#include <unordered_map>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/ops/markers.h"
#include "shoal/core/error.h"
#include "shoal/training/zero/gather_full.h"

namespace shoal::interop {
namespace {

using Kind = zero::ModelState::Kind;

void assign_in_chunks(const zero::ParamShard& shard, const at::Tensor& flat_share) {
  for (const layout::Range chunk : layout::chunks_of(shard.range())) {
    shard.assign(chunk, flat_share.slice(0, chunk.begin, chunk.end));
  }
}

// Copies the weight to the masters wherever a master no longer rounds to it.
void follow_weight(const zero::ParamShard& shard) {
  std::vector<zero::ModelState> masters = {zero::kMaster};
  if (const auto next = shard.find_state(zero::kNextMaster)) masters.push_back(*next);
  for (const layout::Range chunk : layout::chunks_of(shard.range())) {
    const at::Tensor weight = shard.read(zero::kWeight, chunk);
    const at::Tensor unchanged = shard.read(zero::kMaster, chunk).to(weight.dtype()) == weight;
    if (unchanged.all().item<bool>()) continue;
    for (const zero::ModelState field : masters) {
      shard.write(field, chunk, at::where(unchanged, shard.read(field, chunk), weight.to(at::kFloat)));
    }
  }
}

}  // namespace

WrappedModel::WrappedModel(const std::vector<std::string>& unit_names,
                           const std::vector<WrappedParam>& params, const config::TrainSettings& settings,
                           optim::Optimizer optimizer, const parallel::ProcessGroups& groups,
                           int64_t steps_per_epoch)
    : engine_(adopt(unit_names, params), settings, std::move(optimizer), groups, steps_per_epoch) {
  copy_values(params);
}

std::vector<nn::UnitSpec> WrappedModel::adopt(const std::vector<std::string>& unit_names,
                                              const std::vector<WrappedParam>& params) {
  std::vector<nn::UnitSpec> units;
  units.reserve(unit_names.size());
  for (const std::string& name : unit_names) units.push_back({name});
  sharded_params_.resize(units.size());
  for (const WrappedParam& param : params) {
    param.tensor.mutable_grad().reset();
    states_.push_back({param.tensor.requires_grad(), param.tensor.variable_data()});
    units.at(param.unit)
        .parameters.push_back(&parameters_.emplace_back(param.spec, param.tensor, [this, unit = param.unit] {
          // The parameter may have been used outside any unit, where no marker calls this.
          if (ops::in_backward()) gradients_.begin_backward();
          coordinator_.prepare_gradients(unit);
        }));
    ++sharded_params_[param.unit];
  }
  return units;
}

void WrappedModel::copy_values(const std::vector<WrappedParam>& params) {
  std::unordered_map<const ops::Parameter*, zero::ParamShard*> param_shards;
  for (zero::ParamShard& shard : model_.param_shards()) param_shards[&shard.parameter()] = &shard;
  for (size_t i = 0; i < size(); ++i) {
    ParamState& state = states_[i];
    state.shard = param_shards.at(&parameters_[i]);
    state.buffer_view = tensor(i).variable_data();
    if (state.shard->keeps_weight()) state.resident.emplace(tensor(i));
    const at::Tensor original = std::exchange(state.original, {});
    assign_in_chunks(*state.shard, (params[i].sharded ? params[i].sharded->read() : original).reshape(-1));
  }
  engine_.refresh_weights();
  remember_weights();
}

void WrappedModel::update() {
  const at::NoGradGuard no_graph;
  for (size_t i = 0; i < size(); ++i) {
    require(!states_[i].unsharded, "cannot step while ", shard(i).spec().name,
            " is gathered; leave zero.GatheredParameters first");
    require(states_[i].required_gradient || !tensor(i).grad().defined(), shard(i).spec().name,
            " was frozen at initialize, so it has no optimizer state. Make it trainable before that, and "
            "freeze it afterwards for as long as you like");
  }
  coordinator_.reset();
  write_back_edits();
  gradients_.complete();
  const std::vector<zero::ParamShard*> updated = engine_.update(gradients_.factor());
  gradients_.forget();
  coordinator_.refresh_weights();

  // So that autograd refuses a graph from before the step, as it would with a plain optimizer.
  for (const zero::ParamShard* one : updated) one->parameter().value().unsafeGetTensorImpl()->bump_version();
  remember_weights();
}

void WrappedModel::discard_gradients() {
  engine_.discard_gradients();
  for (size_t i = 0; i < size(); ++i) tensor(i).mutable_grad().reset();
  gradients_.forget();
}

void WrappedModel::show_pending_updates(bool shown) {
  write_back_edits();
  if (!engine_.zero_optimizer().show_pending_updates(shown)) return;
  coordinator_.refresh_weights();
  remember_weights();
}

void WrappedModel::apply_pending_updates() {
  write_back_edits();
  engine_.apply_pending_updates();
  remember_weights();
}

void WrappedModel::save(const fs::path& parent, const std::string& tag, const engine::SaveOptions& options) {
  write_back_edits();
  engine::save(engine_, parent, tag, options);
}

Json WrappedModel::load(const fs::path& folder, const engine::LoadOptions& options) {
  write_back_edits();
  Json state = engine::load(engine_, folder, options);
  discard_gradients();
  remember_weights();
  return state;
}

std::vector<double> WrappedModel::load_deepspeed(const fs::path& folder, const engine::LoadOptions& options) {
  write_back_edits();
  std::vector<double> rates = engine::load_deepspeed(engine_, folder, options);
  discard_gradients();
  remember_weights();
  return rates;
}

at::Tensor WrappedModel::read(size_t index, zero::ModelState field, bool whole) {
  const at::NoGradGuard no_graph;
  const zero::ParamShard& own = shard(index);
  if (!own.spec().trainable && field.kind != Kind::Master) return {};
  coordinator_.wait();
  notice_edits(index);
  if (field.kind == Kind::Gradient) {
    whole ? gradients_.complete() : gradients_.write_back();
    if (!coordinator_.has_gradients(unit_of(index))) return {};
  }
  if (field.kind == Kind::Master) field = own.spec().trainable ? zero::kLatestMaster : zero::kWeight;
  const at::Tensor values =
      (whole ? gather_full_tensor(model_, own, field) : own.read(field, own.range())).to(at::kFloat);
  return field.kind == Kind::Gradient ? values.div_(gradients_.factor()) : values;
}

void WrappedModel::write(size_t index, zero::ModelState field, const at::Tensor& values, bool whole) {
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
    engine_.zero_optimizer().drop_pending_updates(own);
    return refresh_weight(index);
  }
  if (field.kind == Kind::Gradient) {
    whole ? gradients_.complete() : gradients_.write_back();
    require(coordinator_.has_gradients(unit_of(index)), spec.name,
            " has no gradient now; set it between backward and step");
    part = part.to(at::kFloat) * gradients_.factor();
    own.parameter().mark_used();
  }
  own.write(field, own.range(), part);
}

at::Tensor WrappedModel::gather_weight(size_t index, int rank) {
  const at::NoGradGuard no_graph;
  coordinator_.wait();
  notice_edits(index);
  return gather_full_tensor(model_, shard(index), zero::kLatestWeight, rank);
}

at::Tensor WrappedModel::unshard(size_t index) {
  if (!releases_weights()) return {};
  const c10::InferenceMode for_any_use(false);
  coordinator_.wait();
  if (shard(index).keeps_weight()) notice_edits(index);
  const at::Tensor whole = gather_full_tensor(
      model_, shard(index), coordinator_.is_running() ? zero::kWeight : zero::kLatestWeight);
  states_[index].unsharded = true;
  coordinator_.set_gathered_by_caller(unit_of(index), --sharded_params_[unit_of(index)] == 0);
  return zero::share_of(shard(index).spec().split, whole);
}

void WrappedModel::reshard(size_t index) {
  ParamState& state = states_.at(index);
  state.unsharded = false;
  state.version = tensor(index)._version();
  // A unit that is in use may have been entered without a gather.
  if (sharded_params_[unit_of(index)]++ > 0) return;
  coordinator_.set_gathered_by_caller(unit_of(index), false);
  coordinator_.refresh_weights();
}

void WrappedModel::set_weight(size_t index, const at::Tensor& weights) {
  coordinator_.wait();
  copy_to_master(index, weights);
  refresh_weight(index);
}

void WrappedModel::copy_to_master(size_t index, const at::Tensor& weights) {
  const at::NoGradGuard no_graph;
  const zero::ParamShard& own = shard(index);
  const at::Tensor flat = weights.detach().reshape(-1);
  for (const layout::Range chunk : layout::chunks_of(own.range())) {
    at::Tensor values = flat.slice(0, chunk.begin, chunk.end).to(accelerator::device());
    if (own.has_master()) {
      // The caller may have started from the weights with pending updates, or from those without.
      const at::Tensor master = own.read(zero::kLatestMaster, chunk);
      at::Tensor unchanged = master.to(values.dtype()) == values;
      if (own.defers_updates()) unchanged |= own.read(zero::kMaster, chunk).to(values.dtype()) == values;
      values = at::where(unchanged, master, values.to(at::kFloat));
    }
    own.assign(chunk, values.clone());
  }
  engine_.zero_optimizer().drop_pending_updates(own);
}

int64_t WrappedModel::move_states(bool masters, bool states, at::Device target) {
  int64_t bytes = 0;
  const auto move = [&](zero::OffloadBuffer& buffer) {
    if (buffer.device() == target) return;
    buffer = zero::OffloadBuffer(buffer.memory().to(target));
    bytes += static_cast<int64_t>(buffer.memory().nbytes());
  };
  for (const zero::ParamShard& one : model_.param_shards()) {
    if (one.update_device().is_cpu()) continue;  // The config has offloaded its state already.
    if (masters && one.has_master()) move(one.buffer(zero::kMaster));
    for (size_t i = 0; states && i < one.state_names().size(); ++i)
      move(one.buffer(zero::optimizer_state(i)));
  }
  return bytes;
}

// Undefined if there is no master that could fall behind the weight.
at::Tensor WrappedModel::fingerprint_of(const ParamState& state) {
  if (!state.resident || !state.shard->has_master()) return {};
  const layout::Range range = state.shard->range();
  return fingerprint(state.buffer_view.view(-1).slice(0, range.begin, range.end));
}

// Called after the engine itself has changed the weights, so that those changes are not taken for edits.
void WrappedModel::remember_weights() {
  for (size_t i = 0; i < size(); ++i) {
    states_[i].version = tensor(i)._version();
    states_[i].fingerprint = fingerprint_of(states_[i]);
  }
}

// Returns whether the caller has given the tensor other data, which is then moved into the engine's buffer.
bool WrappedModel::take_new_data(size_t index) {
  ParamState& state = states_[index];
  const at::Tensor &own = tensor(index), &expected = state.buffer_view;
  const std::string& name = state.shard->spec().name;
  if (state.resident ? state.resident->is_data_of(own) : own.is_alias_of(expected)) return false;
  require(
      own.dtype() == expected.dtype() && own.device() == expected.device(), name, " is ", own.dtype(), " on ",
      own.device(), ", but the engine has it as ", expected.dtype(), " on ", expected.device(),
      ". Undo the call of to(), half() or the like that converted it, or make that call before initialize");
  require(own.sizes() == expected.sizes(), name, " was given .data of the shape ", own.sizes(),
          " in place of ", expected.sizes(), "; resize a model before initialize");
  require(
      state.resident.has_value(), name,
      " was given other .data while stage 3 had gathered it for its module; assign that between steps, or "
      "inside zero.GatheredParameters with a modifier_rank");
  state.resident->take_data_of(own);
  return true;
}

// An edit that autograd counts, or new data, is seen by all ranks alike, so it also drops ZenFlow's pending
// updates. Any other edit may touch only one rank's shard, and that rank alone follows it.
void WrappedModel::notice_edits(size_t first, size_t count) {
  std::vector<ParamState*> compared;
  std::vector<at::Tensor> before, after;
  for (size_t index = first; index < first + count; ++index) {
    ParamState& state = states_[index];
    if (state.unsharded) continue;
    const bool has_new_data = take_new_data(index);
    const int64_t old_version = std::exchange(state.version, tensor(index)._version());
    if (!state.fingerprint.defined()) continue;
    if (has_new_data || state.version != old_version) {
      state.fingerprint = fingerprint_of(state);
      copy_to_master(index, tensor(index));
    } else {
      compared.push_back(&state);
      before.push_back(state.fingerprint);
      after.push_back(fingerprint_of(state));
    }
  }
  // A comparison makes the host wait for a GPU, so a step with no edits makes only one.
  if (compared.empty() || at::cat(before).equal(at::cat(after))) return;
  for (size_t i = 0; i < compared.size(); ++i) {
    if (before[i].equal(after[i])) continue;
    follow_weight(*compared[i]->shard);
    compared[i]->fingerprint = after[i];
  }
}

void WrappedModel::write_back_edits() {
  coordinator_.wait();
  notice_edits(0, size());
}

void WrappedModel::refresh_weight(size_t index) {
  for (zero::FlatBuffer& buffer : model_.units()[unit_of(index)]) buffer.mark_stale();
  coordinator_.refresh_weights();
  states_[index].fingerprint = fingerprint_of(states_[index]);
}

}  // namespace shoal::interop
