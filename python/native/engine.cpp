// Binds what configures a TrainEngine, and its counters. interop.cpp binds the engine's tensors.
#include "native/names.h"
#include "shoal/backend/accelerator/device.h"
#include "shoal/core/strings.h"
#include "shoal/io/config/resolve.h"
#include "shoal/training/engine/train_engine.h"

namespace shoal::python {
namespace {

using config::OptimizerSettings;
using config::TrainSettings;

template <typename Enum>
Enum named(const std::vector<std::string>& names, const std::string& name) {
  const auto found = std::ranges::find(names, name);
  require(found != names.end(), "\"", name, "\" is not one of ", join(names));
  return static_cast<Enum>(found - names.begin());
}

// Calls visit(key, value) for each setting that this kind of optimizer uses.
template <typename Visit>
void for_each_key(OptimizerSettings& settings, const Visit& visit) {
  const config::OptimizerType& type = type_of(settings.kind);
  std::pair betas(settings.beta1, settings.beta2);
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): one of the visitors writes it.
  std::string method = name_of(settings.ns_method);
  visit("lr", settings.lr);
  visit("weight_decay", settings.weight_decay);
  if (type.has_betas) visit("betas", betas);
  if (type.has_eps) visit("eps", settings.eps);
  for (const config::OptimizerKey& key : type.keys) {
    std::visit([&](auto setting) { visit(key.name.c_str(), settings.*setting); }, key.setting);
  }
  if (settings.kind == config::OptimizerKind::Muon) visit("ns_method", method);
  std::tie(settings.beta1, settings.beta2) = betas;
  settings.ns_method = named<config::NewtonSchulz>(config::kNewtonSchulzNames, method);
}

// Returns the optimizer's name, and these settings as a torch parameter group.
std::pair<std::string, py::dict> as_group(OptimizerSettings settings) {
  py::dict group;
  for_each_key(settings, [&](const char* key, const auto& value) { group[key] = value; });
  if (settings.kind == config::OptimizerKind::Muon) group["muon_lr"] = settings.muon_lr;
  return {name_of(settings.kind), group};
}

void add_settings(py::module_& module) {
  py::class_<TrainSettings>(module, "Settings")
      .def_readonly("zero_stage", &TrainSettings::zero_stage)
      .def_readonly("tensor_parallel", &TrainSettings::tensor_parallel)
      .def_readonly("micro_batch", &TrainSettings::micro_batch)
      .def_readonly("grad_accum", &TrainSettings::grad_accum)
      .def_readonly("max_grad_norm", &TrainSettings::max_grad_norm)
      .def_readonly("steps_per_print", &TrainSettings::steps_per_print)
      .def_readonly("wall_clock_breakdown", &TrainSettings::wall_clock_breakdown)
      .def_property(
          "dtype", [](const TrainSettings& settings) { return name_of(settings.dtype); },
          [](TrainSettings& settings, const std::string& name) {
            settings.dtype = dtype_named(name).value();
          })
      .def_property_readonly("optimizer",
                             [](const TrainSettings& settings) { return as_group(settings.optimizer); })
      .def_property_readonly("speculates",
                             [](const TrainSettings& settings) { return settings.offload.speculate; })
      .def_property_readonly(
          "scales_loss",
          [](const TrainSettings& settings) { return optim::LossScaler(settings.loss_scale).scales_loss(); })
      .def("scale_loss_as_amp", [](TrainSettings& settings) {
        settings.loss_scale = {.dynamic = true, .initial_scale = 0x1p16, .window = 2000, .hysteresis = 1};
      });
  module.def("optimizer_names", config::optimizer_names);
  module.def("resolve_settings", [](const std::string& json, int ranks) {
    return config::resolve_settings({.config = "config", .config_text = json}, ranks).settings;
  });
  py::class_<parallel::ProcessGroups>(module, "Groups")
      .def(py::init([](const TrainSettings& settings, const std::shared_ptr<comm::Communicator>& world) {
        const py::gil_scoped_release released;
        accelerator::require_support(settings.dtype);
        return parallel::ProcessGroups(settings, world);
      }))
      .def_property_readonly("tensor", [](const parallel::ProcessGroups& groups) {
        const py::gil_scoped_release released;
        return groups.along(layout::Axis::Tensor);
      });
}

void add_train_state(py::module_& module) {
  using engine::TrainState;
  py::class_<TrainState, std::shared_ptr<TrainState>>(module, "TrainState")
      .def_readwrite("steps", &TrainState::steps)
      .def_readwrite("skipped_steps", &TrainState::skipped_steps)
      .def_readwrite("samples", &TrainState::samples)
      .def_readwrite("micro_steps", &TrainState::micro_steps)
      .def_readwrite("micro_batch", &TrainState::micro_batch)
      .def_readwrite("grad_accum", &TrainState::grad_accum)
      .def_readwrite("forced_boundary", &TrainState::forced_boundary)
      .def_property_readonly("gradient_norm",
                             [](const TrainState& state) { return state.last_update.gradient_norm; })
      .def_property_readonly("applied", [](const TrainState& state) { return state.last_update.applied; })
      .def("batch_size", &TrainState::batch_size)
      .def("is_accumulation_boundary", &TrainState::is_accumulation_boundary)
      .def("count_micro_batch", &TrainState::count_micro_batch)
      .def("warn_if_non_finite", &TrainState::warn_if_non_finite)
      .def("refuse_endless_skips", &TrainState::refuse_endless_skips)
      .def("resume", [](TrainState& state, int64_t steps, int64_t skipped_steps, int64_t samples) {
        state.resume({steps, skipped_steps, samples});
      });
}

}  // namespace

layout::Role role_named(const std::string& name) {
  return named<layout::Role>({"embedding", "matrix", "vector"}, name);
}

OptimizerSettings read_group(const std::string& rule, const py::dict& group) {
  OptimizerSettings settings{.kind = named<config::OptimizerKind>(config::optimizer_names(), rule)};
  for_each_key(settings, [&]<typename Value>(const char* key, Value& value) {
    if (group.contains(key)) value = group[key].cast<Value>();
  });
  settings.muon_lr = settings.lr;  // Muon's parameters have groups of their own.
  return settings;
}

void add_engine(py::module_& module) {
  using optim::Group;
  py::class_<Group>(module, "Rule")
      .def(py::init(
          [](const std::string& rule, const py::dict& group) { return Group{read_group(rule, group)}; }))
      .def_static("foreign", [](std::vector<std::string> state_names, optim::ForeignUpdate update) {
        return Group{{}, std::move(update), std::move(state_names)};
      });
  add_settings(module);
  add_train_state(module);
}

}  // namespace shoal::python
