#include "shoal/training/engine/engine.h"

#include "native/names.h"
#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/ops/markers.h"
#include "shoal/core/strings.h"
#include "shoal/io/config/resolve.h"
#include "shoal/training/engine/checkpoints.h"
#include "shoal/training/engine/parking.h"
#include "shoal/training/engine/registry.h"

namespace shoal::python {
namespace {

using config::OptimizerSettings;
using config::TrainSettings;
using engine::TrainEngine;

template <typename Enum>
Enum named(const std::vector<std::string>& names, const std::string& name) {
  const auto found = std::ranges::find(names, name);
  require(found != names.end(), "\"", name, "\" is not one of ", join(names));
  return static_cast<Enum>(found - names.begin());
}

// Calls visit(key, value) for each setting that the rule reads.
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

// The rule's name, and the keys of a group that has these settings.
std::pair<std::string, py::dict> as_group(OptimizerSettings settings) {
  py::dict group;
  for_each_key(settings, [&](const char* key, const auto& value) { group[key] = value; });
  if (settings.kind == config::OptimizerKind::Muon) group["muon_lr"] = settings.muon_lr;
  return {name_of(settings.kind), group};
}

void add_rule(py::module_& module) {
  using optim::Group;
  py::class_<Group>(module, "Rule")
      .def(py::init(
          [](const std::string& rule, const py::dict& group) { return Group{read_group(rule, group)}; }))
      .def_static("foreign", [](std::vector<std::string> state_names, optim::ForeignUpdate update) {
        return Group{{}, std::move(update), std::move(state_names)};
      });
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
      .def_property_readonly("scales_loss",
                             [](const TrainSettings& settings) {
                               return settings.loss_scale.dynamic || settings.loss_scale.initial_scale != 1;
                             })
      .def("scale_loss_as_amp", [](TrainSettings& settings) {
        settings.loss_scale = {.dynamic = true, .initial_scale = 0x1p16, .window = 2000, .hysteresis = 1};
      });
  module.def("optimizer_names", config::optimizer_names);
  module.def("resolve_settings", [](const std::string& json, int ranks) {
    return config::resolve_settings({.config = "config", .config_text = json}, ranks).settings;
  });
  py::class_<zero::Groups>(module, "Groups")
      .def(py::init([](const TrainSettings& settings, const std::shared_ptr<comm::Communicator>& world) {
        const py::gil_scoped_release released;
        accelerator::require_support(settings.dtype);
        return zero::Groups::of(zero::Policy::from(settings, world->size()).mesh, world);
      }))
      .def_readonly("tensor", &zero::Groups::tensor);
}

void add_members(py::module_& module) {
  using engine::Stowed;
  py::class_<Stowed, std::shared_ptr<Stowed>>(module, "Stowed")
      .def(py::init([](const at::Tensor& tensor, const at::Tensor& like, bool on_host,
                       const std::string& what, const std::shared_ptr<comm::Communicator>& world) {
        const py::gil_scoped_release released;
        return std::make_shared<Stowed>(tensor, like.scalar_type(), on_host, what, world);
      }))
      .def("read", &Stowed::read, WithoutGil())
      .def("write", &Stowed::write, WithoutGil())
      .def("holds", &Stowed::holds)
      .def("fetch", &Stowed::fetch, WithoutGil())
      .def("stow", &Stowed::stow, WithoutGil());
  module.def("storage_of", [](const at::Tensor& tensor) {
    return reinterpret_cast<uintptr_t>(tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl()
                                                            : nullptr);
  });
  py::class_<engine::Member>(module, "Member")
      .def(py::init([](const std::string& name, const at::Tensor& tensor, size_t unit,
                       std::optional<size_t> group, const std::string& role, int64_t heads,
                       const std::optional<layout::Split>& split, const std::shared_ptr<Stowed>& stowed,
                       bool keeps_fp32, bool persistent) {
             return engine::Member{{.name = name,
                                    .shape = tensor.sizes().vec(),
                                    .role = role_named(role),
                                    .trainable = group.has_value(),
                                    .heads = heads,
                                    .split = split.value_or(layout::Split()),
                                    .group = group.value_or(0),
                                    .keeps_fp32 = keeps_fp32,
                                    .persistent = persistent},
                                   tensor,
                                   unit,
                                   stowed};
           }),
           py::arg("name"), py::arg("tensor"), py::arg("unit"), py::arg("group"), py::arg("role"),
           py::arg("heads"), py::arg("split"), py::arg("stowed"), py::arg("keeps_fp32"),
           py::arg("persistent"));
}

std::shared_ptr<TrainEngine> make_engine(const std::vector<std::string>& units,
                                         std::vector<engine::Member> members, const TrainSettings& settings,
                                         std::vector<optim::Group> rules, const zero::Groups& groups,
                                         int64_t steps_per_epoch) {
  const py::gil_scoped_release released;
  for (engine::Member& member : members) member.spec.split.rank = groups.tensor->rank();
  // Its threads may need the GIL to finish.
  const auto destroy = [](TrainEngine* ended) {
    std::optional<py::gil_scoped_release> without;
    if (PyGILState_Check() != 0) without.emplace();
    delete ended;
  };
  std::shared_ptr<TrainEngine> made(
      new TrainEngine(units, members, settings, optim::Optimizer::of_groups(std::move(rules)), groups,
                      steps_per_epoch),
      destroy);
  engine::enrol(made);
  return made;
}

zero::Field field_named(const TrainEngine& engine, size_t index, const std::string& name) {
  if (name == "master") return zero::kMaster;
  const zero::ParamShard& shard = engine.shard(index);
  if (name == "gradient" || !shard.spec().trainable) return zero::kGradient;
  const auto found = std::ranges::find(shard.state_names(), name);
  require(found != shard.state_names().end(), "the optimizer keeps no \"", name, "\" for ", shard.spec().name,
          "; it has [", join(shard.state_names()), "]");
  return zero::state_field(found - shard.state_names().begin());
}

template <typename Get>
auto for_each_parameter(Get get) {
  return [get](const TrainEngine& engine) {
    std::vector<std::decay_t<decltype(get(engine.shard(0)))>> values;
    values.reserve(engine.size());
    for (size_t i = 0; i < engine.size(); ++i) values.push_back(get(engine.shard(i)));
    return values;
  };
}

using EngineClass = py::class_<TrainEngine, std::shared_ptr<TrainEngine>>;

void add_training(EngineClass& methods) {
  methods
      .def(
          "enter",
          [](TrainEngine& engine, const std::vector<size_t>& units) {
            for (const size_t unit : units) engine.coordinator().enter(unit);
          },
          WithoutGil())
      .def(
          "leave",
          [](TrainEngine& engine, const std::vector<size_t>& units) {
            at::Tensor token;
            for (auto unit = units.rbegin(); unit != units.rend(); ++unit) {
              token = engine.coordinator().leave(*unit);
            }
            return token;
          },
          WithoutGil())
      .def("abandon", [](TrainEngine& engine) { engine.coordinator().abandon(); })
      .def("set_last_micro_batch",
           [](TrainEngine& engine, bool last) { engine.coordinator().set_last_micro_batch(last); })
      .def_property_readonly("loss_scale", [](TrainEngine& engine) { return engine.scaler().scale(); })
      .def("refuse_endless_skips", &TrainEngine::refuse_endless_skips)
      .def(
          "expect",
          [](TrainEngine& engine, std::vector<optim::Group> rules) {
            engine.set_groups(std::move(rules));
            engine.expect({});
          },
          WithoutGil())
      .def(
          "step",
          [](TrainEngine& engine, std::vector<optim::Group> rules) {
            engine.set_groups(std::move(rules));
            const engine::StepResult result = engine.step({});
            return std::pair(result.gradient_norm, result.non_finite);
          },
          WithoutGil())
      .def_property_readonly(
          "has_pending_updates",
          [](TrainEngine& engine) { return engine.zero_optimizer().has_pending_updates(); })
      .def("apply_pending_updates", &TrainEngine::apply_pending_updates, WithoutGil());
}

void add_gradients(EngineClass& methods) {
  methods
      .def(
          "set_divisor",
          [](TrainEngine& engine, int64_t divisor) { engine.gradients().set_divisor(divisor); }, WithoutGil())
      .def(
          "end_micro_batch", [](TrainEngine& engine) { engine.gradients().end_micro_batch(); }, WithoutGil())
      .def(
          "collect_gradients", [](TrainEngine& engine) { engine.gradients().collect(); }, WithoutGil())
      .def("is_trainable",
           [](TrainEngine& engine, size_t index) { return engine.shard(index).spec().trainable; })
      .def("has_gradient", [](TrainEngine& engine,
                              size_t index) { return engine.gradients().is_visible(engine.shard(index)); })
      .def("assigned_gradient",
           [](TrainEngine& engine, size_t index) { return engine.gradients().assigned(engine.shard(index)); })
      .def(
          "lend_gradient",
          [](TrainEngine& engine, size_t index) { return engine.gradients().lend(engine.shard(index)); },
          WithoutGil())
      .def(
          "assign_gradient",
          [](TrainEngine& engine, size_t index, const std::optional<at::Tensor>& values) {
            engine.gradients().assign(engine.shard(index), values.value_or(at::Tensor()));
          },
          WithoutGil())
      .def("gradient_generation", [](TrainEngine& engine, size_t index) {
        return engine.gradients().generation(engine.shard(index));
      });
}

void add_values(EngineClass& methods) {
  using zero::ParamShard;
  methods.def_property_readonly("releases_weights", &TrainEngine::releases_weights)
      .def_property_readonly("names",
                             for_each_parameter([](const ParamShard& shard) { return shard.spec().name; }))
      .def_property_readonly(
          "tensors", for_each_parameter([](const ParamShard& shard) { return shard.parameter().value(); }))
      .def_property_readonly("state_names",
                             for_each_parameter([](const ParamShard& shard) { return shard.state_names(); }))
      .def_property_readonly("update_counts",
                             for_each_parameter([](const ParamShard& shard) { return shard.steps; }))
      .def("set_update_count",
           [](TrainEngine& engine, size_t index, int64_t count) { engine.shard(index).steps = count; })
      .def("unit_of", &TrainEngine::unit_of)
      .def(
          "read",
          [](TrainEngine& engine, size_t index, const std::string& field, bool whole) {
            return engine.read(index, field_named(engine, index, field), whole);
          },
          WithoutGil())
      .def(
          "write",
          [](TrainEngine& engine, size_t index, const std::string& field, const at::Tensor& values,
             bool whole) {
            require(values.defined(), "the value must be a tensor, not None");
            engine.write(index, field_named(engine, index, field), values, whole);
          },
          WithoutGil())
      .def("collect_weight", &TrainEngine::collect_weight, WithoutGil())
      .def("lend", &TrainEngine::lend, WithoutGil())
      .def("take_back", &TrainEngine::take_back, WithoutGil())
      .def("note_untracked_alias", &TrainEngine::note_untracked_alias)
      .def("edit", &TrainEngine::edit, WithoutGil())
      .def(
          "release_weights", [](TrainEngine& engine) { engine.coordinator().refresh_weights(); },
          WithoutGil());
}

void add_checkpoints(EngineClass& methods) {
  methods
      .def(
          "save",
          [](TrainEngine& engine, const fs::path& parent, const std::string& tag, const std::string& state,
             bool with_frozen, const std::function<void(const fs::path&)>& add_files) {
            engine::save(engine, parent, tag, parse_json(state, "the state"), with_frozen, add_files);
          },
          WithoutGil())
      .def(
          "load",
          [](TrainEngine& engine, const fs::path& folder, bool strict, bool optimizer,
             const std::string& rule) {
            return engine::load(engine, folder, {strict, optimizer, rule}).dump();
          },
          WithoutGil())
      .def(
          "load_deepspeed",
          [](TrainEngine& engine, const fs::path& folder, bool strict, bool optimizer,
             const std::string& rule) {
            return engine::load_deepspeed(engine, folder, {strict, optimizer, rule});
          },
          WithoutGil());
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
  add_rule(module);
  add_settings(module);
  add_members(module);
  EngineClass methods(module, "Engine");
  methods.def(py::init(&make_engine));
  add_training(methods);
  add_gradients(methods);
  add_values(methods);
  add_checkpoints(methods);
  module.def("tie", ops::tie);
  module.def("park", engine::park, WithoutGil());
  module.def("unpark", engine::unpark, WithoutGil());
  module.def("dismiss", engine::dismiss);
  module.def("write_file_atomically", write_file_atomically);
  module.def("place_of", [](const at::Tensor& tensor) {
    const std::optional<engine::Place> place = engine::place_of(tensor);
    return place ? std::optional(std::pair(place->engine, place->index)) : std::nullopt;
  });
  module.def(
      "gradient_sink",
      [](const at::Tensor& tensor) {
        const std::shared_ptr<ops::Parameter> parameter = engine::parameter_of(tensor);
        return parameter && parameter->trainable() ? parameter->gradient_sink() : at::Tensor();
      },
      WithoutGil());
}

}  // namespace shoal::python
