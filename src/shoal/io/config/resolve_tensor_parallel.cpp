#include <algorithm>

#include "shoal/core/strings.h"
#include "shoal/io/config/resolver.h"

namespace shoal::config {
namespace {

constexpr std::string_view kSection = "tensor_parallel";
constexpr std::string_view kPresetKey = "tensor_parallel.preset_model";
constexpr Range kSizes{.high = 1 << 16};

// DeepSpeed reads the size from either of two keys, and 0 means off.
Sourced<int64_t> resolve_size(Resolver& resolver) {
  MaybeSourced<int64_t> size;
  for (const std::string_view key : {"tensor_parallel.autotp_size", "tensor_parallel.tp.tp_size"}) {
    const MaybeSourced<int64_t> given = resolver.file().read<int64_t>(key, kSizes);
    // Configs that DeepSpeed writes out have a tp_size of 1 whatever the size is.
    if (given && given->value > (key.ends_with(".tp_size") ? 1 : 0)) size = key_or_flag(size, given);
  }
  const auto flag = from_flag<int64_t>("--tensor-parallel", resolver.flags().tensor_parallel,
                                       {.low = 1, .high = kSizes.high});
  return key_or_flag(size, flag).value_or(Sourced<int64_t>{1, "default"});
}

std::vector<std::string> read_texts(const Json& list, const std::string& source) {
  require(list.is_array() &&
              std::all_of(list.begin(), list.end(), [](const Json& item) { return item.is_string(); }),
          source, " must be a list of texts");
  return list.get<std::vector<std::string>>();
}

LayerRule read_rule(ConfigFile& file, const Json& spec, const std::string& source) {
  static const std::vector<std::string> types = {"column", "row", "skip"};
  static const std::vector<std::string> hints = {"shape", "partition_dim", "grad_allreduce"};
  require(spec.is_object(), source, " must be a section such as {\"patterns\": [\".*q_proj\"]}");
  LayerRule rule{.source = source};
  std::string type = "column";
  bool gathers = false;
  for (const auto& [name, value] : spec.items()) {
    const std::string key = concat(source, ".", name);
    if (value.is_null()) continue;
    if (name == "patterns") {
      rule.patterns = read_texts(value, key);
    } else if (name == "model_types") {
      rule.model_types = read_texts(value, key);
    } else if (name == "partition_type") {
      type = one_of(Sourced<std::string>{convert<std::string>(value, key), key}, types)->value;
    } else if (name == "gather_output") {
      gathers = convert<bool>(value, key);
    } else if (std::ranges::count(hints, name) > 0) {
      file.report_unused(concat("tensor_parallel.partition_config.layer_specs.", name), kKnownLayouts);
    } else if (!is_comment(name)) {
      file.warn(concat(source, ": unknown key \"", name,
                       "\" is ignored; a rule has patterns, partition_type, gather_output and model_types"));
    }
  }
  require(!rule.patterns.empty(), source, " has no patterns; give some, such as [\".*q_proj\"]");
  require(!gathers || type == "column", source, ": gather_output needs the partition_type \"column\"");
  if (gathers) rule.type = PartitionType::GatheredColumn;
  if (type != "column") rule.type = type == "row" ? PartitionType::Row : PartitionType::Skip;
  return rule;
}

PartitionRules resolve_rules(Resolver& resolver) {
  ConfigFile& file = resolver.file();
  PartitionRules rules{.warnings_are_errors = resolver.flags().strict};
  if (const MaybeSourced<Json> specs = file.read<Json>("tensor_parallel.partition_config.layer_specs")) {
    require(specs->value.is_array(), specs->source, " must be a list of rules");
    for (const Json& spec : specs->value) {
      rules.layers.push_back(read_rule(file, spec, concat(specs->source, "[", rules.layers.size(), "]")));
    }
    if (!rules.layers.empty()) rules.source = specs->source;
  }
  if (!resolver.choose("tensor_parallel.partition_config.use_default_specs", true).value) {
    file.mark_unused(kPresetKey, "use_default_specs is false");
  } else if (const MaybeSourced<std::string> preset = file.read<std::string>(kPresetKey)) {
    rules.preset = to_lower(preset->value);
    rules.source = rules.source.empty() ? preset->source : rules.source + " and preset_model";
  }
  resolver.fill("tensor_parallel.partition_config.strict_mode", rules.strict);
  resolver.fill("tensor_parallel.vocab_parallel_lm_head", rules.split_head);
  resolver.fill("tensor_parallel.vocab_parallel_embedding", rules.split_embedding);
  return rules;
}

}  // namespace

void resolve_tensor_parallel(Resolver& resolver, int ranks, TrainSettings& settings) {
  const Sourced<int64_t> size = resolve_size(resolver);
  if (size.value == 1) return resolver.file().mark_unused(kSection, "tensor parallelism is off");
  require(ranks % size.value == 0, size.source, " is ", size.value, ", but there ",
          ranks == 1 ? "is " : "are ", ranks, ranks == 1 ? " rank" : " ranks", "; start a multiple of ",
          size.value, ", as with --ranks ", (ranks / size.value + 1) * size.value);
  settings.tensor_parallel = static_cast<int>(resolver.show("tensor_parallel", size));
  settings.partition = resolve_rules(resolver);
}

}  // namespace shoal::config
