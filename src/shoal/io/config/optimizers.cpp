#include "shoal/io/config/optimizers.h"

namespace shoal::config {

const std::vector<OptimizerType>& optimizer_types() {
  static const std::vector<OptimizerType> types = list_optimizer_types();
  return types;
}

const OptimizerType& type_of(OptimizerKind kind) { return optimizer_types().at(static_cast<size_t>(kind)); }

const std::string& name_of(OptimizerKind kind) { return type_of(kind).name; }

std::vector<std::string> optimizer_names() {
  std::vector<std::string> names;
  names.reserve(optimizer_types().size());
  for (const OptimizerType& type : optimizer_types()) names.push_back(type.name);
  return names;
}

Json values_of_keys(const OptimizerSettings& settings) {
  Json values = Json::object();
  for (const OptimizerKey& key : type_of(settings.kind).keys) {
    std::visit([&](auto setting) { values[key.name] = settings.*setting; }, key.setting);
  }
  return values;
}

}  // namespace shoal::config
