// Binds training/interop. Python knows a WrappedModel as `Engine`.
#include "native/names.h"
#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/ops/markers.h"
#include "shoal/core/strings.h"
#include "shoal/training/interop/registry.h"
#include "shoal/training/interop/wrapped_model.h"

namespace shoal::python {
namespace {

using config::TrainSettings;
using interop::WrappedModel;

void add_params(py::module_& module) {
  using interop::ShardedTensor;
  py::class_<ShardedTensor, std::shared_ptr<ShardedTensor>>(module, "ShardedTensor")
      .def(py::init([](const at::Tensor& tensor, const at::Tensor& like, bool on_host,
                       const std::string& what, const std::shared_ptr<comm::Communicator>& world) {
        const py::gil_scoped_release released;
        return std::make_shared<ShardedTensor>(tensor, like.scalar_type(), on_host, what, world);
      }))
      .def("read", &ShardedTensor::read, WithoutGil())
      .def("write", &ShardedTensor::write, WithoutGil())
      .def("holds", &ShardedTensor::holds)
      .def("unshard", &ShardedTensor::unshard, WithoutGil())
      .def("reshard", &ShardedTensor::reshard, WithoutGil());
  module.def("storage_of", [](const at::Tensor& tensor) {
    return reinterpret_cast<uintptr_t>(tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl()
                                                            : nullptr);
  });
  py::class_<interop::WrappedParam>(module, "WrappedParam")
      .def(py::init([](const std::string& name, const at::Tensor& tensor, size_t unit,
                       std::optional<size_t> group, const std::string& role, int64_t heads,
                       const std::optional<layout::Split>& split,
                       const std::shared_ptr<ShardedTensor>& sharded, bool keeps_fp32, bool persistent) {
             return interop::WrappedParam{{.name = name,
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
                                          sharded};
           }),
           py::arg("name"), py::arg("tensor"), py::arg("unit"), py::arg("group"), py::arg("role"),
           py::arg("heads"), py::arg("split"), py::arg("sharded"), py::arg("keeps_fp32"),
           py::arg("persistent"));
}

std::shared_ptr<WrappedModel> make_engine(const std::vector<std::string>& units,
                                          std::vector<interop::WrappedParam> params,
                                          const TrainSettings& settings, std::vector<optim::Group> rules,
                                          const parallel::ProcessGroups& groups, int64_t steps_per_epoch) {
  const py::gil_scoped_release released;
  for (interop::WrappedParam& param : params) param.spec.split.rank = groups.index(layout::Axis::Tensor);
  // Its threads may need the GIL to finish.
  const auto destroy = [](WrappedModel* ended) {
    std::optional<py::gil_scoped_release> without;
    if (PyGILState_Check() != 0) without.emplace();
    delete ended;
  };
  std::shared_ptr<WrappedModel> made(
      new WrappedModel(units, params, settings, optim::Optimizer::of_groups(std::move(rules)), groups,
                       steps_per_epoch),
      destroy);
  interop::register_model(made);
  return made;
}

zero::ModelState field_named(const WrappedModel& model, size_t index, const std::string& name) {
  if (name == "master") return zero::kMaster;
  const zero::ParamShard& shard = model.shard(index);
  if (name == "gradient" || !shard.spec().trainable) return zero::kGradient;
  const auto found = shard.find_state(name);
  require(found.has_value(), "the optimizer keeps no \"", name, "\" for ", shard.spec().name, "; it has [",
          join(shard.state_names()), "]");
  return *found;
}

template <typename Get>
auto for_each_parameter(Get get) {
  return [get](const WrappedModel& model) {
    std::vector<std::decay_t<decltype(get(model.shard(0)))>> values;
    values.reserve(model.size());
    for (size_t i = 0; i < model.size(); ++i) values.push_back(get(model.shard(i)));
    return values;
  };
}

using EngineClass = py::class_<WrappedModel, std::shared_ptr<WrappedModel>>;

void add_training(EngineClass& methods) {
  methods
      .def(
          "enter",
          [](WrappedModel& model, const std::vector<size_t>& units) {
            for (const size_t unit : units) model.coordinator().pre_forward(unit);
          },
          WithoutGil())
      .def(
          "leave",
          [](WrappedModel& model, const std::vector<size_t>& units) {
            at::Tensor token;
            for (auto unit = units.rbegin(); unit != units.rend(); ++unit) {
              token = model.coordinator().post_forward(*unit);
            }
            return token;
          },
          WithoutGil())
      .def("abandon", [](WrappedModel& model) { model.coordinator().reset(); })
      .def("set_last_micro_batch",
           [](WrappedModel& model, bool last) { model.coordinator().set_last_micro_batch(last); })
      .def_property_readonly("loss_scale",
                             [](WrappedModel& model) { return model.engine().state().scaler.scale(); })
      .def_property(
          "state", [](WrappedModel& model) { return model.engine().shared_state(); },
          [](WrappedModel& model, std::shared_ptr<engine::TrainState> state) {
            model.engine().continue_from(std::move(state));
          })
      .def(
          "expect",
          [](WrappedModel& model, std::vector<optim::Group> rules) {
            model.engine().set_groups(std::move(rules));
            model.engine().announce_update(model.gradients().factor_of_divided_loss());
          },
          WithoutGil())
      .def(
          "update",
          [](WrappedModel& model, std::vector<optim::Group> rules) {
            model.engine().set_groups(std::move(rules));
            model.update();
          },
          WithoutGil())
      .def_property_readonly(
          "has_pending_updates",
          [](WrappedModel& model) { return model.engine().zero_optimizer().has_pending_updates(); })
      .def("show_pending_updates", &WrappedModel::show_pending_updates, WithoutGil())
      .def("apply_pending_updates", &WrappedModel::apply_pending_updates, WithoutGil());
}

void add_gradients(EngineClass& methods) {
  methods
      .def(
          "set_divisor", [](WrappedModel& model, double divisor) { model.gradients().set_divisor(divisor); },
          WithoutGil())
      .def(
          "end_micro_batch", [](WrappedModel& model) { model.gradients().end_micro_batch(); }, WithoutGil())
      .def(
          "collect_gradients", [](WrappedModel& model) { model.gradients().collect(); }, WithoutGil())
      .def("is_trainable",
           [](WrappedModel& model, size_t index) { return model.shard(index).spec().trainable; })
      .def("has_gradient",
           [](WrappedModel& model, size_t index) { return model.gradients().is_visible(model.shard(index)); })
      .def("assigned_gradient",
           [](WrappedModel& model, size_t index) { return model.gradients().assigned(model.shard(index)); })
      .def(
          "full_gradient",
          [](WrappedModel& model, size_t index) {
            return model.gradients().full_gradient(model.shard(index));
          },
          WithoutGil())
      .def(
          "assign_gradient",
          [](WrappedModel& model, size_t index, const std::optional<at::Tensor>& values) {
            model.gradients().assign(model.shard(index), values.value_or(at::Tensor()));
          },
          WithoutGil())
      .def("gradient_generation", [](WrappedModel& model, size_t index) {
        return model.gradients().generation(model.shard(index));
      });
}

void add_values(EngineClass& methods) {
  using zero::ParamShard;
  methods.def_property_readonly("releases_weights", &WrappedModel::releases_weights)
      .def_property_readonly("names",
                             for_each_parameter([](const ParamShard& shard) { return shard.spec().name; }))
      .def_property_readonly(
          "tensors", for_each_parameter([](const ParamShard& shard) { return shard.parameter().value(); }))
      .def_property_readonly("state_names",
                             for_each_parameter([](const ParamShard& shard) { return shard.state_names(); }))
      .def_property_readonly("update_counts",
                             for_each_parameter([](const ParamShard& shard) { return shard.steps; }))
      .def("set_update_count",
           [](WrappedModel& model, size_t index, int64_t count) { model.shard(index).steps = count; })
      .def("unit_of", &WrappedModel::unit_of)
      .def(
          "read",
          [](WrappedModel& model, size_t index, const std::string& field, bool whole) {
            return model.read(index, field_named(model, index, field), whole);
          },
          WithoutGil())
      .def(
          "write",
          [](WrappedModel& model, size_t index, const std::string& field, const at::Tensor& values,
             bool whole) {
            require(values.defined(), "the value must be a tensor, not None");
            model.write(index, field_named(model, index, field), values, whole);
          },
          WithoutGil())
      .def("gather_weight", &WrappedModel::gather_weight, WithoutGil())
      .def("unshard", &WrappedModel::unshard, WithoutGil())
      .def("reshard", &WrappedModel::reshard, WithoutGil())
      .def("set_weight", &WrappedModel::set_weight, WithoutGil())
      .def(
          "release_weights", [](WrappedModel& model) { model.coordinator().refresh_weights(); },
          WithoutGil());
}

void add_checkpoints(EngineClass& methods) {
  methods
      .def(
          "save",
          [](WrappedModel& model, const fs::path& parent, const std::string& tag,
             const std::optional<std::string>& rule, bool with_frozen, const std::string& keys,
             const std::function<void(const fs::path&)>& add_files) {
            model.save(parent, tag, {rule, with_frozen, parse_json(keys, "the manifest's keys"), add_files});
          },
          WithoutGil())
      .def(
          "load",
          [](WrappedModel& model, const fs::path& folder, bool strict, bool optimizer,
             const std::string& rule) { return model.load(folder, {strict, optimizer, rule}).dump(); },
          WithoutGil())
      .def(
          "load_deepspeed",
          [](WrappedModel& model, const fs::path& folder, bool strict, bool optimizer,
             const std::string& rule) { return model.load_deepspeed(folder, {strict, optimizer, rule}); },
          WithoutGil());
}

}  // namespace

void add_interop(py::module_& module) {
  add_params(module);
  EngineClass methods(module, "Engine");
  methods.def(py::init(&make_engine));
  add_training(methods);
  add_gradients(methods);
  add_values(methods);
  add_checkpoints(methods);
  module.def("tie", ops::tie);
  module.def("fingerprint", interop::fingerprint, WithoutGil());
  module.def(
      "offload_states",
      [](WrappedModel& model, bool masters, bool states) {
        return model.move_states(masters, states, at::kCPU);
      },
      WithoutGil());
  module.def(
      "reload_states",
      [](WrappedModel& model) { return model.move_states(true, true, accelerator::device()); }, WithoutGil());
  module.def("unregister_model", interop::unregister_model);
  module.def("write_file_atomically", write_file_atomically);
  module.def("place_of", [](const at::Tensor& tensor) {
    const std::optional<interop::Location> place = interop::place_of(tensor);
    return place ? std::optional(std::pair(place->model, place->index)) : std::nullopt;
  });
  module.def(
      "gradient_sink",
      [](const at::Tensor& tensor) {
        const std::shared_ptr<ops::Parameter> parameter = interop::parameter_of(tensor);
        return parameter && parameter->trainable() ? parameter->gradient_sink() : at::Tensor();
      },
      WithoutGil());
}

}  // namespace shoal::python
