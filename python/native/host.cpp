// What this process can learn from its host, and the files that it reads and writes without an engine.
#include "native/module.h"
#include "shoal/backend/accelerator/device.h"
#include "shoal/core/error.h"
#include "shoal/core/rank_environment.h"
#include "shoal/core/resources.h"
#include "shoal/io/checkpoint/manifest.h"
#include "shoal/io/config/config_file.h"
#include "shoal/io/hub/safetensors.h"
#include "shoal/training/trainer/monitor.h"

namespace shoal::python {
namespace {

std::optional<std::tuple<int, int, int, std::optional<int>>> own_place() {
  const std::optional<RankInfo> info = rank_from_environment();
  if (!info) return std::nullopt;
  return std::tuple(info->rank, info->world_size, info->local_rank,
                    info->knows_host ? std::optional(info->local_size) : std::nullopt);
}

at::Tensor read_tensor(const hub::SafetensorsReader& file, const std::string& name) {
  const hub::StoredTensor* stored = file.find(name);
  require(stored != nullptr, "the file has no tensor named ", name);
  at::Tensor tensor = at::empty(stored->shape, accelerator::scalar_type(stored->dtype));
  file.read(name, 0, {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()});
  return tensor;
}

}  // namespace

void add_host(py::module_& module) {
  module.def("rank_from_environment", own_place);
  module.def("set_place_on_host", set_place_on_host);
  module.def("describe_rank_variables", describe_rank_variables);
  module.def("rank_variable_names", rank_variable_names);
  module.def("resident_bytes", [] { return resident_bytes(); });
  module.def("available_bytes", [] { return available_bytes(); });

  module.def("read_config", [](const fs::path& path) {
    return py::module_::import("json").attr("loads")(config::read_config(path).dump());
  });
  module.def(
      "verify_checkpoint",
      [](const fs::path& folder) { checkpoint::verify_if_checkpoint(folder, *comm::single_rank()); },
      WithoutGil());
  py::class_<hub::SafetensorsReader>(module, "SafetensorsFile")
      .def(py::init<const fs::path&>())
      .def("names", &hub::SafetensorsReader::names)
      .def("read", read_tensor, WithoutGil());

  module.def("has_monitors", [](const config::TrainSettings& settings) {
    return settings.tensorboard.enabled || settings.csv_monitor.enabled;
  });
  py::class_<trainer::Monitors>(module, "Monitors")
      .def(py::init([](const config::TrainSettings& settings) { return trainer::Monitors(settings, "."); }))
      .def("record", &trainer::Monitors::record)
      .def("flush", &trainer::Monitors::flush);
}

}  // namespace shoal::python
