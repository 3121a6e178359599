#include "shoal/trainer.h"

#include <ATen/core/grad_mode.h>

#include <set>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/comm/numbers.h"
#include "shoal/core/log.h"
#include "shoal/io/config/resolve.h"
#include "shoal/training/interop/wrapped_model.h"

namespace shoal {
namespace {

constexpr size_t kSharedUnit = engine::TrainEngine::kRootUnit;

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

interop::WrappedParam wrap_parameter(const Trainer::Parameter& parameter, size_t unit) {
  const auto& [name, tensor, is_embedding] = parameter;
  require(tensor.defined() && tensor.is_leaf() && tensor.is_floating_point() && tensor.numel() > 0, name,
          " must be a leaf tensor with floating-point values");
  const layout::Role role = is_embedding ? layout::Role::Embedding
                                         : (tensor.dim() > 1 ? layout::Role::Matrix : layout::Role::Vector);
  return {{.name = name, .shape = tensor.sizes().vec(), .role = role, .trainable = tensor.requires_grad()},
          tensor,
          unit};
}

// Checks the parameters, and gives each tensor the values that rank 0 has.
std::vector<interop::WrappedParam> wrap_parameters(const Trainer::Model& model, comm::Communicator& world) {
  std::vector<interop::WrappedParam> params;
  std::set<std::string> names;
  std::set<const void*> tensors;
  for (size_t unit = 0; unit <= model.blocks.size(); ++unit) {
    for (const Trainer::Parameter& parameter : unit == kSharedUnit ? model.shared : model.blocks[unit - 1]) {
      params.push_back(wrap_parameter(parameter, unit));
      require(names.insert(parameter.name).second, "two parameters are named ", parameter.name,
              "; rename one");
      require(tensors.insert(parameter.tensor.const_data_ptr()).second, parameter.name,
              " is another parameter's tensor; list it once, as shared if several blocks use it");
    }
  }
  require(
      std::ranges::any_of(params, [](const interop::WrappedParam& param) { return param.spec.trainable; }),
      "no parameter requires a gradient, so there is nothing to train");
  for (const interop::WrappedParam& param : params) {
    const at::Tensor values = param.tensor.detach().contiguous();
    world.broadcast(values, 0, param.spec.name);
    param.tensor.set_data(values);
  }
  return params;
}

}  // namespace

class Trainer::State {
 public:
  State(const std::shared_ptr<comm::Communicator>& world, const Model& given,
        const config::TrainSettings& settings, int64_t total_steps)
      : rule(name_of(settings.optimizer.kind)),
        blocks(given.blocks.size()),
        total_steps(total_steps),
        model(name_units(given), wrap_parameters(given, *world), settings,
              optim::Optimizer(settings.optimizer), parallel::ProcessGroups(settings, world), 0) {}

  // Runs `forward` with the shared parameters gathered. Given the result's `gradient`, it
  // also runs backward. If either throws, the step's gradients are discarded.
  at::Tensor run_model(const std::function<at::Tensor()>& forward,
                       std::optional<double> gradient = std::nullopt) {
    require_idle();
    is_running = true;
    try {
      model.coordinator().pre_forward(kSharedUnit);
      at::Tensor result = forward();
      const at::Tensor token = model.coordinator().post_forward(kSharedUnit);
      if (gradient) {
        model.coordinator().backward(token, {result}, {at::full_like(result, *gradient)});
        model.gradients().collect();
      }
      is_running = false;
      return result;
    } catch (...) {
      is_running = false;
      model.coordinator().reset();
      model.discard_gradients();
      throw;
    }
  }

  // After the last step the caller may read its tensors directly, so they get ZenFlow's pending updates.
  void show_final_weights() {
    if (progress().steps == total_steps) model.show_pending_updates(true);
  }

  void require_idle() const {
    require(!is_running,
            "a function given to step() or evaluate() may call only run_block() and the getters");
  }

  engine::TrainState& progress() { return model.engine().state(); }

  std::string rule;  // The optimizer's name.
  size_t blocks;
  int64_t total_steps;
  bool is_running = false;
  interop::WrappedModel model;
};

Trainer::Trainer(const Ranks& ranks, const Model& model, const fs::path& config, int64_t total_steps) {
  require(total_steps >= 1, "total_steps is ", total_steps, ", but it must be at least 1");
  const std::shared_ptr<comm::Communicator> world = ranks.world_->split(0, "a trainer's own group");
  const config::TrainSettings settings = read_settings(config, world->size());
  // It may refuse the config, so it is made before the engine takes over the caller's tensors.
  const optim::Schedule schedule(settings.schedule, settings.optimizer, total_steps);
  state_ = std::make_unique<State>(world, model, settings, total_steps);
  state_->model.engine().set_schedule(schedule);
}

Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;
Trainer::~Trainer() = default;

at::ScalarType Trainer::dtype() const { return accelerator::scalar_type(state_->progress().dtype); }

int64_t Trainer::micro_batch_size() const { return state_->progress().micro_batch; }

int64_t Trainer::micro_batches() const { return state_->progress().grad_accum; }

int64_t Trainer::steps_taken() const { return state_->progress().steps; }

Trainer::Step Trainer::step(const std::function<at::Tensor(int64_t)>& loss) {
  state_->require_idle();
  interop::WrappedModel& model = state_->model;
  engine::TrainState& progress = state_->progress();
  model.show_pending_updates(false);
  const at::AutoGradMode with_graph(true);
  const double learning_rate = model.engine().rates().lr;
  const int64_t count = micro_batches();
  at::Tensor sum = at::zeros({}, accelerator::options(DType::Fp32));
  model.engine().accumulate(count, model.gradients().factor(), [&](int64_t micro_batch) {
    const auto forward = [&] {
      const at::Tensor own = loss(micro_batch);
      require(own.defined() && own.numel() == 1, "the loss must be a tensor of one value");
      return own.reshape({}).to(at::kFloat);
    };
    sum += state_->run_model(forward, progress.scaler.scale() / count).detach();
  });
  model.update();
  progress.count_step(progress.batch_size());
  progress.refuse_endless_skips();
  state_->show_final_weights();
  comm::Communicator& world = model.engine().model().world();
  const double total = comm::all_reduce_number(world, sum.item<double>(), comm::Reduction::Sum, "the loss");
  return {.loss = total / (count * world.size()),
          .gradient_norm = *progress.last_update.gradient_norm,
          .learning_rate = learning_rate,
          .skipped = !progress.last_update.applied};
}

at::Tensor Trainer::evaluate(const std::function<at::Tensor()>& forward) {
  const at::NoGradGuard no_graph;
  state_->require_idle();
  state_->model.show_pending_updates(true);
  return state_->run_model(forward);
}

at::Tensor Trainer::run_block(size_t block, const std::function<at::Tensor()>& forward) {
  require(state_->is_running, "call run_block() from a function given to step() or evaluate()");
  require(block < state_->blocks, "there is no block ", block, ", since the model has ", state_->blocks);
  state_->model.coordinator().pre_forward(block + 1);
  at::Tensor result = forward();
  state_->model.coordinator().post_forward(block + 1);
  return result;
}

at::Tensor Trainer::read(const std::string& name) {
  state_->require_idle();
  interop::WrappedModel& model = state_->model;
  for (size_t index = 0; index < model.size(); ++index) {
    if (model.shard(index).spec().name == name) return model.read(index, zero::kMaster, /*whole=*/true);
  }
  reject("the model has no parameter named ", name);
}

void Trainer::save(const fs::path& folder) {
  state_->require_idle();
  const fs::path named = (fs::absolute(folder) / "").parent_path();  // Without a last slash.
  state_->model.save(named.parent_path(), named.filename(), {.rule = state_->rule});
}

void Trainer::load(const fs::path& folder) {
  state_->require_idle();
  const Json state = state_->model.load(folder, {.rule = state_->rule});
  state_->progress().resume(engine::Progress::from_json(state.at("progress")));
  state_->show_final_weights();
}

}  // namespace shoal
