#include "shoal/models/spelling.h"

#include <fnmatch.h>

#include "shoal/core/strings.h"

namespace shoal::models {
namespace {

// The head that goes with kOlderRoot.
constexpr const char* kOlderHead = "language_model.lm_head";

}  // namespace

Spelling Spelling::in(const hub::WeightFiles* files, const nn::ModelConfig& config) {
  Spelling spelling{config.names.root, config.storage.head};
  if (files == nullptr) return spelling;
  const std::vector<std::string> stored = files->names();
  const auto has_module = [&](const std::string& module) {
    const auto next = std::ranges::lower_bound(stored, module + ".");
    return next != stored.end() && next->starts_with(module + ".");
  };
  for (const char* root : kRoots) {
    if (!has_module(spelling.root + config.names.layers) && has_module(root + config.names.layers)) {
      spelling.root = root;
    }
  }
  if (spelling.root == kOlderRoot) spelling.head = kOlderHead;
  if (!has_module(spelling.head) && has_module(nn::kHeadModule)) spelling.head = nn::kHeadModule;
  return spelling;
}

std::string Spelling::of(const std::string& parameter, const nn::Names& names) const {
  if (parameter.starts_with(names.root)) return root + parameter.substr(names.root.size());
  const std::string_view own_head = nn::kHeadModule;
  return parameter.starts_with(own_head) ? head + parameter.substr(own_head.size()) : parameter;
}

bool Spelling::is_copied(const std::string& stored, const nn::ModelConfig& config) const {
  const nn::Storage& storage = config.storage;
  const auto matches = [&](const std::string& glob) {
    return ::fnmatch(glob.c_str(), stored.c_str(), 0) == 0;
  };
  if (stored.starts_with("mtp.") || std::ranges::any_of(storage.copied, matches)) return true;
  const std::string layers = concat(root, config.names.layers, ".");
  if (!stored.starts_with(layers)) return storage.is_wrapped && !stored.starts_with(head + ".");
  const std::string_view rest = std::string_view(stored).substr(layers.size());
  return storage.has_mtp_layers &&
         parse_number<int64_t>(rest.substr(0, rest.find('.'))) >= std::ssize(config.layers);
}

}  // namespace shoal::models
