#include "shoal/training/interop/registry.h"

#include <mutex>
#include <unordered_map>

#include "shoal/training/interop/wrapped_model.h"

namespace shoal::interop {
namespace {

struct Entry {
  std::weak_ptr<WrappedModel> model;
  size_t index;
};

// A living model holds its tensors, so no other tensor has one of their addresses.
std::unordered_map<const void*, Entry> entries;
std::mutex entries_mutex;

}  // namespace

void register_model(const std::shared_ptr<WrappedModel>& model) {
  const std::scoped_lock lock(entries_mutex);
  std::erase_if(entries, [](const auto& entry) { return entry.second.model.expired(); });
  for (size_t i = 0; i < model->size(); ++i) {
    entries[model->tensor(i).unsafeGetTensorImpl()] = {model, i};
  }
}

void unregister_model(const std::shared_ptr<WrappedModel>& model) {
  const std::scoped_lock lock(entries_mutex);
  for (size_t i = 0; i < model->size(); ++i) entries.erase(model->tensor(i).unsafeGetTensorImpl());
}

std::optional<Location> place_of(const at::Tensor& tensor) {
  const std::scoped_lock lock(entries_mutex);
  const auto found = entries.find(tensor.unsafeGetTensorImpl());
  if (found == entries.end()) return std::nullopt;
  Location location{found->second.model.lock(), found->second.index};
  return location.model ? std::optional(std::move(location)) : std::nullopt;
}

std::shared_ptr<ops::Parameter> parameter_of(const at::Tensor& tensor) {
  const std::optional<Location> location = place_of(tensor);
  if (!location) return nullptr;
  return {location->model, &location->model->shard(location->index).parameter()};
}

}  // namespace shoal::interop
