#include "shoal/trainer.h"

#include <ATen/core/grad_mode.h>

#include <set>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/comm/numbers.h"
#include "shoal/core/log.h"
#include "shoal/io/config/resolve.h"
#include "shoal/training/engine/checkpoints.h"

namespace shoal {
namespace {

constexpr size_t kSharedUnit = 0;

config::TrainSettings read_settings(const fs::path& config, int ranks) {
  const config::TrainSettings settings = config::resolve_settings({.config = config}, ranks).settings;
  accelerator::require_support(settings.dtype);
  require(settings.tensor_parallel == 1, config,
          " asks for tensor parallelism, which needs a model whose layers Shoal knows; remove autotp_size");
  if (settings.tensorboard.enabled || settings.csv_monitor.enabled || settings.wall_clock_breakdown ||
      settings.steps_per_print > 0) {
    log_warning(config,
                ": the monitors, wall_clock_breakdown and steps_per_print have no effect on a Trainer; "
                "record what step() returns");
  }
  return settings;
}

std::vector<std::string> name_units(const Trainer::Model& model) {
  std::vector<std::string> names = {"the shared parameters"};
  for (size_t block = 0; block < model.blocks.size(); ++block) names.push_back(concat("block ", block));
  return names;
}

engine::Member member_for(const Trainer::Parameter& parameter, size_t unit) {
  const auto& [name, tensor, is_embedding] = parameter;
  require(tensor.defined() && tensor.is_leaf() && tensor.is_floating_point() && tensor.numel() > 0, name,
          " must be a leaf tensor with floating-point values");
  const layout::Role role = is_embedding ? layout::Role::Embedding
                                         : (tensor.dim() > 1 ? layout::Role::Matrix : layout::Role::Vector);
  return {{.name = name, .shape = tensor.sizes().vec(), .role = role, .trainable = tensor.requires_grad()},
          tensor,
          unit};
}

// Gives each tensor the values that rank 0 has.
std::vector<engine::Member> enlist(const Trainer::Model& model, comm::Communicator& world) {
  std::vector<engine::Member> members;
  std::set<std::string> names;
  std::set<const void*> tensors;
  for (size_t unit = 0; unit <= model.blocks.size(); ++unit) {
    for (const Trainer::Parameter& parameter : unit == kSharedUnit ? model.shared : model.blocks[unit - 1]) {
      members.push_back(member_for(parameter, unit));
      require(names.insert(parameter.name).second, "two parameters are named ", parameter.name,
              "; rename one");
      require(tensors.insert(parameter.tensor.const_data_ptr()).second, parameter.name,
              " is another parameter's tensor; list it once, as shared if several blocks use it");
    }
  }
  require(std::ranges::any_of(members, [](const engine::Member& member) { return member.spec.trainable; }),
          "no parameter requires a gradient, so there is nothing to train");
  for (const engine::Member& member : members) {
    const at::Tensor values = member.tensor.detach().contiguous();
    world.broadcast(values, 0, member.spec.name);
    member.tensor.set_data(values);
  }
  return members;
}

}  // namespace

class Trainer::State {
 public:
  State(const std::shared_ptr<comm::Communicator>& ranks, const Model& model, const fs::path& config,
        int64_t total_steps)
      : world(ranks->split(0, "a trainer's own group")),
        settings(read_settings(config, world->size())),
        schedule(settings.schedule, settings.optimizer, total_steps),
        blocks(model.blocks.size()),
        total_steps(total_steps),
        engine(name_units(model), enlist(model, *world), settings, optim::Optimizer(settings.optimizer),
               zero::Groups::of(zero::Policy::from(settings, world->size()).mesh, world), 0) {}

  // Given a `seed`, it also runs backward from the result. A failure takes the step's gradients with it.
  at::Tensor run_pass(const std::function<at::Tensor()>& forward, std::optional<double> seed = std::nullopt) {
    require_rest();
    is_in_pass = true;
    try {
      engine.coordinator().enter(kSharedUnit);
      at::Tensor result = forward();
      const at::Tensor token = engine.coordinator().leave(kSharedUnit);
      if (seed) {
        engine.coordinator().backward(token, {result}, {at::full_like(result, *seed)});
        engine.gradients().collect();
      }
      is_in_pass = false;
      return result;
    } catch (...) {
      is_in_pass = false;
      engine.coordinator().abandon();
      engine.discard_gradients();
      throw;
    }
  }

  // After the last step, the caller may use its tensors directly.
  void show_final_weights() {
    if (steps == total_steps) engine.show_pending_updates(true);
  }

  void require_rest() const {
    require(!is_in_pass,
            "a function given to step() or evaluate() may call only run_block() and the getters");
  }

  std::shared_ptr<comm::Communicator> world;
  config::TrainSettings settings;
  optim::Schedule schedule;
  size_t blocks;
  int64_t total_steps;
  int64_t steps = 0;
  int64_t applied_steps = 0;
  int64_t samples = 0;
  bool is_in_pass = false;
  engine::TrainEngine engine;
};

Trainer::Trainer(const Ranks& ranks, const Model& model, const fs::path& config, int64_t total_steps) {
  require(total_steps >= 1, "total_steps is ", total_steps, ", but it must be at least 1");
  state_ = std::make_unique<State>(ranks.world_, model, config, total_steps);
}

Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;
Trainer::~Trainer() = default;

at::ScalarType Trainer::dtype() const { return accelerator::scalar_type(state_->settings.dtype); }

int64_t Trainer::micro_batch_size() const { return state_->settings.micro_batch; }

int64_t Trainer::micro_batches() const { return state_->settings.grad_accum; }

int64_t Trainer::steps_taken() const { return state_->steps; }

Trainer::Step Trainer::step(const std::function<at::Tensor(int64_t)>& loss) {
  state_->require_rest();
  engine::TrainEngine& engine = state_->engine;
  engine.show_pending_updates(false);
  const at::AutoGradMode with_graph(true);
  const optim::Schedule::Values now = state_->schedule.at(state_->applied_steps);
  const int64_t count = micro_batches();
  at::Tensor sum = at::zeros({}, accelerator::options(DType::Fp32));
  for (int64_t micro_batch = 0; micro_batch < count; ++micro_batch) {
    const bool is_last = micro_batch + 1 == count;
    engine.coordinator().set_last_micro_batch(is_last);
    if (is_last) engine.expect(now);
    const auto forward = [&] {
      const at::Tensor own = loss(micro_batch);
      require(own.defined() && own.numel() == 1, "the loss must be a tensor of one value");
      return own.reshape({}).to(at::kFloat);
    };
    sum += state_->run_pass(forward, engine.scaler().scale() / count).detach();
  }
  const engine::StepResult result = engine.step(now);
  comm::Communicator& world = *state_->world;
  ++state_->steps;
  state_->samples += micro_batch_size() * count * world.size();
  if (!result.non_finite) ++state_->applied_steps;
  engine.refuse_endless_skips();
  state_->show_final_weights();
  const double total = comm::all_reduce_number(world, sum.item<double>(), comm::Reduction::Sum, "the loss");
  return {.loss = total / (count * world.size()),
          .gradient_norm = result.gradient_norm,
          .learning_rate = now.lr,
          .skipped = result.non_finite.has_value()};
}

at::Tensor Trainer::evaluate(const std::function<at::Tensor()>& forward) {
  const at::NoGradGuard no_graph;
  state_->require_rest();
  state_->engine.show_pending_updates(true);
  return state_->run_pass(forward);
}

at::Tensor Trainer::run_block(size_t block, const std::function<at::Tensor()>& forward) {
  require(state_->is_in_pass, "call run_block() from a function given to step() or evaluate()");
  require(block < state_->blocks, "there is no block ", block, ", since the model has ", state_->blocks);
  state_->engine.coordinator().enter(block + 1);
  at::Tensor result = forward();
  state_->engine.coordinator().leave(block + 1);
  return result;
}

at::Tensor Trainer::read(const std::string& name) {
  state_->require_rest();
  engine::TrainEngine& engine = state_->engine;
  for (size_t index = 0; index < engine.size(); ++index) {
    if (engine.shard(index).spec().name == name) return engine.read(index, zero::kMaster, /*whole=*/true);
  }
  reject("the model has no parameter named ", name);
}

void Trainer::save(const fs::path& folder) {
  state_->require_rest();
  const config::TrainSettings& settings = state_->settings;
  const Json state = {
      {"progress",
       {{"step", state_->steps}, {"applied_steps", state_->applied_steps}, {"samples", state_->samples}}},
      {"settings", {{"dtype", name_of(settings.dtype)}, {"optimizer", name_of(settings.optimizer.kind)}}}};
  const fs::path named = (fs::absolute(folder) / "").parent_path();  // Without a last slash.
  engine::save(state_->engine, named.parent_path(), named.filename(), state, /*with_frozen=*/true,
               [](const fs::path& /*unfinished*/) {});
}

void Trainer::load(const fs::path& folder) {
  state_->require_rest();
  const Json state = engine::load(state_->engine, folder, {.rule = name_of(state_->settings.optimizer.kind)});
  state_->steps = state.at("progress").at("step");
  state_->applied_steps = state.at("progress").at("applied_steps");
  state_->samples = state.at("progress").value("samples", int64_t{0});
  state_->show_final_weights();
}

}  // namespace shoal
