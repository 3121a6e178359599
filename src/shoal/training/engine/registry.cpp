#include "shoal/training/engine/registry.h"

#include <mutex>
#include <unordered_map>

#include "shoal/training/engine/engine.h"

namespace shoal::engine {
namespace {

struct Entry {
  std::weak_ptr<TrainEngine> engine;
  size_t index;
};

// A living engine holds its tensors, so no other tensor has one of their addresses.
std::unordered_map<const void*, Entry> entries;
std::mutex entries_mutex;

}  // namespace

void enrol(const std::shared_ptr<TrainEngine>& engine) {
  const std::scoped_lock lock(entries_mutex);
  std::erase_if(entries, [](const auto& entry) { return entry.second.engine.expired(); });
  for (size_t i = 0; i < engine->size(); ++i) {
    entries[engine->tensor(i).unsafeGetTensorImpl()] = {engine, i};
  }
}

void dismiss(const std::shared_ptr<TrainEngine>& engine) {
  const std::scoped_lock lock(entries_mutex);
  for (size_t i = 0; i < engine->size(); ++i) entries.erase(engine->tensor(i).unsafeGetTensorImpl());
}

std::optional<Place> place_of(const at::Tensor& tensor) {
  const std::scoped_lock lock(entries_mutex);
  const auto found = entries.find(tensor.unsafeGetTensorImpl());
  if (found == entries.end()) return std::nullopt;
  Place place{found->second.engine.lock(), found->second.index};
  return place.engine ? std::optional(std::move(place)) : std::nullopt;
}

std::shared_ptr<ops::Parameter> parameter_of(const at::Tensor& tensor) {
  const std::optional<Place> place = place_of(tensor);
  if (!place) return nullptr;
  return {place->engine, &place->engine->shard(place->index).parameter()};
}

}  // namespace shoal::engine
