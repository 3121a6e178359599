#include "shoal/models/tower_merge.h"

#include "shoal/io/checkpoint/tensor_file.h"

namespace shoal::models {
namespace {

// Drops the parts of a name that differ between files and transformers' memory, and between its releases.
std::string tower_key(std::string name) {
  constexpr std::string_view kOuter = "model.", kInner = ".vision_model";
  if (name.starts_with(kOuter)) name.erase(0, kOuter.size());
  if (const size_t found = name.find(kInner); found != std::string::npos) name.erase(found, kInner.size());
  return name;
}

// A convolution's kernel counts among its inputs, so all axes but the first become one.
at::Tensor read_as_matrix(const hub::WeightFiles& files, const std::string& name) {
  const hub::StoredTensor& tensor = *files.find(name);
  const at::Tensor values = checkpoint::read_range(files, name, {0, tensor.elements()}).to(at::kFloat);
  return values.view({tensor.shape.empty() ? 1 : tensor.shape[0], -1});
}

}  // namespace

TowerMerge::TowerMerge(const Model& model, const fs::path& folder) : model_(model) {
  constexpr const char* kRemedy = "; merge this adapter with PEFT";
  std::map<std::string, std::string> in_base;
  for (const std::string& name : model.copied_tensors()) in_base[tower_key(name)] = name;
  for (const std::string& stored : model.tower_tensors()) {
    const std::string name = without_adapter_prefix(stored);
    const auto change_to = [&](const std::string& parameter) -> Change& {
      const auto found = in_base.find(tower_key(parameter));
      require(found != in_base.end(), folder, " holds ", stored, ", but the base model has no ", parameter,
              kRemedy);
      return changes_[found->second];
    };
    if (!nn::is_lora_tensor(name)) {
      change_to(nn::without_wrappers(name)).replacement = stored;
      continue;
    }
    const std::string module = name.substr(0, name.find(".lora_")), kind = name.substr(module.size());
    static const std::map<std::string, std::string Change::*> kinds = {
        {nn::kLoraDown, &Change::down},
        {nn::kLoraUp, &Change::up},
        {nn::kDoraMagnitude, &Change::magnitude},
        {nn::kLoraBias, &Change::bias}};
    require(kinds.contains(kind), folder, " holds ", stored,
            ", but only linear layers and convolutions of the other towers can be merged", kRemedy);
    Change& change = change_to(module + (kind == nn::kLoraBias ? ".bias" : ".weight"));
    change.*kinds.at(kind) = stored;
    change.scale = model.parameters().lora()->scale_of(module, /*fused=*/1);
  }
  for (const auto& [name, change] : changes_) {
    require(fits(change, *model.base_files()->find(name)), folder, " has tensors for ", name,
            " that do not fit its shape in the base model", kRemedy);
  }
}

bool TowerMerge::fits(const Change& change, const hub::StoredTensor& tensor) const {
  const hub::WeightFiles& adapter = *model_.adapter_files();
  if (tensor.elements() == 0) return false;
  for (const std::string& name : {change.replacement, change.bias}) {
    if (!name.empty() && adapter.find(name)->shape != tensor.shape) return false;
  }
  const hub::StoredTensor *down = adapter.find(change.down), *up = adapter.find(change.up);
  const hub::StoredTensor* magnitude = adapter.find(change.magnitude);
  if (down == nullptr || up == nullptr) return down == up && magnitude == nullptr;
  if (tensor.shape.size() < 2 || down->shape.empty() || up->shape.empty()) return false;
  const int64_t outputs = tensor.shape[0], rank = down->shape[0];
  return rank > 0 && down->elements() / rank == tensor.elements() / outputs && up->shape[0] == outputs &&
         up->elements() / outputs == rank && (magnitude == nullptr || magnitude->elements() == outputs);
}

at::Tensor TowerMerge::merged(const std::string& name) const {
  const Change& change = changes_.at(name);
  const auto own = std::bind_front(read_as_matrix, std::cref(*model_.adapter_files()));
  at::Tensor values =
      change.replacement.empty() ? read_as_matrix(*model_.base_files(), name) : own(change.replacement);
  if (!change.bias.empty()) values.add_(own(change.bias), change.scale);
  if (!change.down.empty()) values.addmm_(own(change.up), own(change.down), /*beta=*/1, change.scale);
  if (!change.magnitude.empty()) {
    values.mul_(own(change.magnitude).view({-1, 1}) / values.norm(2, {1}, /*keepdim=*/true));
  }
  return values;
}

}  // namespace shoal::models
