#include <fnmatch.h>

#include <algorithm>
#include <functional>
#include <optional>

#include "shoal/core/log.h"
#include "shoal/core/strings.h"
#include "shoal/io/text/tokenizer/pattern.h"
#include "shoal/parallel/tensor_parallel/layers.h"

namespace shoal::tensor_parallel {
namespace {

using layout::Style;
using NameList = std::vector<std::string_view>;

struct Rule {
  std::function<std::optional<Style>(const Layer&)> style_for;
  std::string name;        // For messages.
  bool must_match = true;  // Whether to warn if it matches no layer.
  bool matched = false;
  bool overruled = false;
};

struct Source {
  std::string name;
  std::vector<Rule> rules;
};

// A plan that matches the last part of each layer's name. `owners` are the presets or model types using it.
struct BuiltIn {
  std::vector<std::string> owners;
  NameList columns;
  NameList rows;
};

const NameList kStandardColumns = {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"};
const NameList kStandardRows = {"o_proj", "down_proj"};
const BuiltIn kPhi3 = {{"phi3"}, {"qkv_proj", "gate_up_proj"}, kStandardRows};

// Neither table names experts, which are always split.
const BuiltIn kPresets[] = {
    {{"llama", "qwen2", "mixtral"}, kStandardColumns, kStandardRows},
    kPhi3,
    {{"bloom", "chatglm"}, {"query_key_value", "dense_h_to_4h"}, {"dense", "dense_4h_to_h"}},
    {{"deepseek_v2"}, {"q_b_proj", "kv_b_proj", "gate_proj", "up_proj"}, kStandardRows},
};

// transformers keeps these plans in its Python classes, so config.json lacks them. It gathers the outputs of
// Phi-3's fused matrices only because it cannot split them by heads.
const BuiltIn kFamilies[] = {
    {{"llama", "mistral", "qwen2", "qwen3", "granite", "qwen2_moe", "qwen3_moe", "mixtral", "granitemoe"},
     kStandardColumns,
     kStandardRows},
    kPhi3,
    {{"phi"}, {"q_proj", "k_proj", "v_proj", "fc1"}, {"dense", "fc2"}},
};

// The style names of transformers 4 and 5. Those mapped to nullopt all-reduce the output of a parent module,
// which is already done here by the Row layers inside it.
const std::pair<std::optional<Style>, NameList> kTransformersStyles[] = {
    {Style::Column, {"colwise", "unit_colwise", "packed_colwise", "local_colwise"}},
    {Style::GatheredColumn, {"colwise_rep", "colwise_gather_output"}},
    {Style::Row, {"rowwise", "unit_rowwise", "packed_rowwise", "local_rowwise", "local_packed_rowwise"}},
    {Style::SlicingRow, {"rowwise_rep", "rowwise_split_input"}},
    {Style::Vocabulary, {"embedding_rowwise"}},
    {Style::Whole, {"replicate", "replicated", "replicated_with_grad_allreduce", "mla_kv_a_proj"}},
    {std::nullopt, {"all_reduce", "moe_tp_experts", "gather", "local"}},
};

template <typename Items, typename Item>
bool contains(const Items& items, const Item& item) {
  return std::ranges::find(items, item) != std::end(items);
}

std::optional<Rule> built_in_rule(std::span<const BuiltIn> table, const std::string& owner,
                                  std::string name) {
  const auto plan =
      std::ranges::find_if(table, [&](const BuiltIn& row) { return contains(row.owners, owner); });
  if (plan == table.end()) return std::nullopt;
  return Rule{[plan](const Layer& layer) -> std::optional<Style> {
                if (contains(plan->columns, layer.last_name())) return Style::Column;
                if (contains(plan->rows, layer.last_name())) return Style::Row;
                return std::nullopt;
              },
              std::move(name)};
}

Rule preset_rule(const std::string& preset) {
  std::vector<std::string> known;
  for (const BuiltIn& row : kPresets) known.insert(known.end(), row.owners.begin(), row.owners.end());
  require(contains(known, preset), "tensor_parallel.preset_model is \"", preset, "\"; use one of ",
          join(known), ", or remove it for the model's own plan");
  return *built_in_rule(kPresets, preset, concat("the preset \"", preset, "\""));
}

Style style_of(config::PartitionType type) {
  if (type == config::PartitionType::Column) return Style::Column;
  if (type == config::PartitionType::GatheredColumn) return Style::GatheredColumn;
  return type == config::PartitionType::Row ? Style::Row : Style::Whole;
}

Rule pattern_rule(const std::string& pattern, const config::LayerRule& given) {
  const std::string name = concat("the pattern \"", pattern, "\" (", given.source, ")");
  text::Pattern anchored;
  try {
    text::regex_pattern(pattern);  // Compiled as given first, so that an error quotes the user's text.
    anchored = text::regex_pattern(concat("\\A(?:", pattern, ")"));
  } catch (const InputError& error) {
    reject(given.source, ": ", error.what());
  }
  return {[anchored, name, style = style_of(given.type)](const Layer& layer) {
            std::optional<Style> found;
            try {
              anchored(layer.weight, [&](text::Range) { found = style; });
            } catch (const InputError&) {
              reject(name, " takes too long to match ", layer.weight, "; simplify it");
            }
            return found;
          },
          name};
}

Source from_ds_config(const PlanOptions& request) {
  Source source{request.rules.source};
  for (const config::LayerRule& given : request.rules.layers) {
    if (!given.model_types.empty() && !contains(given.model_types, request.model_type)) continue;
    for (const std::string& pattern : given.patterns) source.rules.push_back(pattern_rule(pattern, given));
  }
  if (!request.rules.preset.empty()) source.rules.push_back(preset_rule(request.rules.preset));
  require(!source.rules.empty(), source.name, " has no rule for the model type \"", request.model_type,
          "\"; add it to model_types, or remove partition_config for the model's own plan");
  return source;
}

std::optional<Style> transformers_style(const std::string& key, const Json& value) {
  for (const auto& [style, names] : kTransformersStyles) {
    if (value.is_string() && contains(names, value.get<std::string>())) return style;
  }
  reject("config.json: base_model_tp_plan gives ", key, " the style ", value.dump(),
         ", which is not supported; use colwise, rowwise or replicate, or remove the plan");
}

Source from_model_config(const Json& plan) {
  require(plan.is_object(), "config.json: base_model_tp_plan must map names to styles, such as ",
          "{\"layers.*.mlp.up_proj\": \"colwise\"}");
  Source source{"base_model_tp_plan in config.json"};
  for (const auto& [key, value] : plan.items()) {
    const std::optional<Style> style = transformers_style(key, value);
    if (!style) continue;
    source.rules.push_back({.style_for =
                                [style, glob = "*." + key](const Layer& layer) {
                                  const bool matches =
                                      ::fnmatch(glob.c_str(), ("." + layer.module).c_str(), 0) == 0;
                                  return matches ? style : std::nullopt;
                                },
                            .name = concat("\"", key, "\" (", source.name, ")"),
                            // transformers renames and stacks experts when it loads them.
                            .must_match = key.find("experts") == std::string::npos});
  }
  return source;
}

Source choose_source(const PlanOptions& request) {
  if (!request.rules.layers.empty() || !request.rules.preset.empty()) return from_ds_config(request);
  const auto given = request.config.find("base_model_tp_plan");
  if (given != request.config.end() && !given->empty()) return from_model_config(*given);
  const std::string family = "transformers' plan for " + request.model_type;
  if (const auto rule = built_in_rule(kFamilies, request.model_type, family)) return {family, {*rule}};
  const auto by_kind = [](const Layer& layer) {
    return layer.natural_style() == Style::Whole ? std::nullopt : std::optional(layer.natural_style());
  };
  return {"the names of the layers", {{by_kind, "the list of well-known layer names"}}};
}

struct Grant {
  Style style;
  std::string_view reason;  // Why a rule asking for another style is overruled. Empty needs no warning.
};

// The style that a layer gets, given what the first matching rule asks for, if there is one.
Grant grant(const Layer& layer, std::optional<Style> asked, const config::PartitionRules& rules) {
  if (layer.kind == LayerKind::Replicated)
    return {Style::Whole, "norms, routers and position tables stay whole"};
  if (!layer.is_linear()) {
    const bool allowed = layer.kind == LayerKind::Head ? rules.split_head : rules.split_embedding;
    return {allowed && asked != Style::Whole ? Style::Vocabulary : Style::Whole};
  }
  if (layer.in_expert && layer.kind != LayerKind::Unknown) {
    return {layer.natural_style(), "experts are always split by their width"};
  }
  if (layer.natural_style() == Style::Column && (asked == Style::Row || asked == Style::SlicingRow)) {
    return {Style::GatheredColumn, "the first layers of a block are cut by their outputs"};
  }
  return {asked == Style::Vocabulary ? Style::Column : asked.value_or(Style::Whole)};
}

// Applies a source's rules, and keeps track of those that have no effect.
class Matcher {
 public:
  explicit Matcher(const PlanOptions& request)
      : source_(choose_source(request)), settings_(request.rules), quiet_(request.quiet) {}

  Style style_for(const Layer& layer) {
    Rule* first = nullptr;
    std::optional<Style> asked;
    for (Rule& rule : source_.rules) {
      if (first != nullptr && rule.matched) continue;
      const std::optional<Style> style = rule.style_for(layer);
      rule.matched |= style.has_value();
      if (!style || first != nullptr) continue;
      first = &rule;
      asked = style;
    }
    const auto [granted, reason] = grant(layer, asked, settings_);
    if (first == nullptr) {
      require(!settings_.strict || !layer.is_linear() || granted != Style::Whole, "no rule of ", source_.name,
              " matches ", layer.weight, ", and strict_mode is on; add one, with partition_type \"skip\" to ",
              "leave the layer whole");
    } else if (granted != asked && !reason.empty() && !std::exchange(first->overruled, true)) {
      warn(concat(first->name, " does not decide for ", layer.weight, ": ", reason));
    }
    return granted;
  }

  void report_unmatched(std::span<const Layer> layers) const {
    const auto example = std::ranges::find_if(layers, &Layer::is_linear);
    for (const Rule& rule : source_.rules) {
      if (rule.matched || !rule.must_match) continue;
      warn(concat(rule.name, " matches no layer",
                  example == layers.end() ? "" : "; this model has names such as " + example->weight));
    }
  }

  const std::string& source() const { return source_.name; }

 private:
  void warn(const std::string& message) const {
    require(!settings_.warnings_are_errors, "--strict-config makes this warning an error: ", message);
    if (!quiet_) log_warning(message);
  }

  Source source_;
  const config::PartitionRules& settings_;
  bool quiet_;
};

}  // namespace

RequestedStyles requested_styles(std::span<const Layer> layers, const PlanOptions& request) {
  Matcher matcher(request);
  RequestedStyles requested{.source = matcher.source()};
  for (const Layer& layer : layers) requested.styles.push_back(matcher.style_for(layer));
  matcher.report_unmatched(layers);
  // A tied head is the last layer. The embedding is the same tensor, so it takes the head's style.
  if (!layers.empty() && layers.back().tied) {
    requested.styles[std::ranges::find(layers, LayerKind::Embedding, &Layer::kind) - layers.begin()] =
        requested.styles.back();
  }
  return requested;
}

}  // namespace shoal::tensor_parallel
