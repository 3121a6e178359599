#include "shoal/nn/positions.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "shoal/backend/accelerator/device.h"

namespace shoal::nn {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

struct Unscaled {
  double theta;
  double width;  // The number of rotated features in each head.
  double max_length;
  double original_length;  // The context length in pretraining, before it was extended.

  double frequency(int64_t pair) const { return std::pow(theta, -2.0 * static_cast<double>(pair) / width); }
};

bool has_entries_by_layer_type(const Json& parameters) {
  return std::any_of(parameters.begin(), parameters.end(),
                     [](const Json& value) { return value.is_object(); });
}

// The object under `key`, which is empty if the key is absent.
Fields nested_fields(const Fields& config, const std::string& key) {
  return {config.get<Json>(key, Json::object()), concat(config.source(), ": \"", key, "\"")};
}

void add_if_absent(Json& parameters, const Fields& config, const char* key) {
  if (!parameters.contains(key) && config.has(key)) parameters[key] = config.get<Json>(key);
}

Json parameters_of_every_layer(const Fields& config) {
  const char* key = config.has("rope_scaling") && !config.get<Json>("rope_scaling").empty()
                        ? "rope_scaling"
                        : "rope_parameters";
  Json merged = nested_fields(config, key).json();
  if (has_entries_by_layer_type(merged))
    config.refuse(key, "this family has the same RoPE in every type of layer");
  add_if_absent(merged, config, "rope_theta");
  const char* original = "original_max_position_embeddings";
  if (config.has(original)) merged[original] = config.get<Json>(original);
  return merged;
}

Json parameters_of_layer_type(const Fields& config, const std::string& layer_type) {
  const Fields by_type = nested_fields(config, "rope_parameters");
  if (!by_type.json().empty() && !has_entries_by_layer_type(by_type.json())) {
    config.refuse("rope_parameters",
                  concat("this family needs an entry for each layer type, such as \"", layer_type, "\""));
  }
  Json merged = nested_fields(by_type, layer_type).json();
  if (layer_type == "full_attention") {
    merged.update(nested_fields(config, "rope_scaling").json());
    add_if_absent(merged, config, "rope_theta");
  }
  if (merged.value("truncate", Json()) == false) {
    config.refuse(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters",
                  "transformers ignores \"truncate\" in this family; remove it");
  }
  return merged;
}

// Collects RoPE's keys, which transformers 4 and 5 keep in different places, into one object.
Fields gather_parameters(const Fields& config, const std::string& layer_type) {
  Json merged =
      layer_type.empty() ? parameters_of_every_layer(config) : parameters_of_layer_type(config, layer_type);
  add_if_absent(merged, config, "partial_rotary_factor");
  return {merged, concat(config.source(), " (RoPE", layer_type.empty() ? "" : " of " + layer_type, ")")};
}

const char* type_key(const Fields& rope) { return rope.has("rope_type") ? "rope_type" : "type"; }
std::string type_of(const Fields& rope) { return rope.get<std::string>(type_key(rope), "default"); }

double positive(const Fields& rope, const std::string& key, std::optional<double> fallback = std::nullopt) {
  const double value = fallback ? rope.get(key, *fallback) : rope.get<double>(key);
  if (value <= 0) rope.refuse(key, "it must be above 0");
  return value;
}

Rope::Scaling dynamic(const Fields& rope, const Unscaled& base) {
  return {[base, factor = positive(rope, "factor")](int64_t pair, int64_t length) {
            const double stretch =
                factor * std::max(1.0, static_cast<double>(length) / base.max_length) - factor + 1;
            Unscaled stretched = base;
            stretched.theta *= std::pow(stretch, base.width / (base.width - 2));
            return stretched.frequency(pair);
          },
          1, static_cast<int64_t>(base.max_length)};
}

Rope::Scaling llama3(const Fields& rope, const Unscaled& base) {
  const double factor = positive(rope, "factor");
  const double low = positive(rope, "low_freq_factor");
  const double high = positive(rope, "high_freq_factor");
  return {[=](int64_t pair, int64_t /*length*/) {
    const double turns = base.original_length * base.frequency(pair) / kTurn;
    const double kept = turns <= low ? 0 : (turns >= high ? 1 : (turns - low) / (high - low));
    return base.frequency(pair) * std::lerp(1 / factor, 1.0, kept);
  }};
}

Rope::Scaling yarn(const Fields& rope, const Unscaled& base) {
  const double factor = positive(rope, "factor", base.max_length / base.original_length);
  const auto pair_that_turns = [&](double times) {
    return base.width * std::log(base.original_length / (kTurn * times)) / (2 * std::log(base.theta));
  };
  const double fast = pair_that_turns(positive(rope, "beta_fast", 32));
  const double slow = pair_that_turns(positive(rope, "beta_slow", 1));
  const bool truncate = rope.get("truncate", true);
  const double first = std::max(truncate ? std::floor(fast) : fast, 0.0);
  const double last = std::min(truncate ? std::ceil(slow) : slow, base.width - 1);
  const double ramp = last == first ? 0.001 : last - first;

  const auto growth = [&](double weight) { return 1 + 0.1 * weight * std::log(std::max(factor, 1.0)); };
  const double own = rope.get("mscale", 0.0);
  const double all = rope.get("mscale_all_dim", 0.0);
  return {[=](int64_t pair, int64_t /*length*/) {
            const double slowed = std::clamp((static_cast<double>(pair) - first) / ramp, 0.0, 1.0);
            return base.frequency(pair) * std::lerp(1.0, 1 / factor, slowed);
          },
          rope.get("attention_factor", own != 0 && all != 0 ? growth(own) / growth(all) : growth(1))};
}

Rope::Scaling longrope(const Fields& rope, const Unscaled& base) {
  const auto divisors = [&](const std::string& key) {
    auto values = rope.get<std::vector<double>>(key);
    if (2 * values.size() != static_cast<size_t>(base.width)) {
      rope.refuse(key, concat("it must have ", base.width / 2, " numbers, one for each rotated pair"));
    }
    return values;
  };
  const double factor = positive(rope, "factor", base.max_length / base.original_length);
  return {
      [base, near = divisors("short_factor"), far = divisors("long_factor")](int64_t pair, int64_t length) {
        return base.frequency(pair) / (static_cast<double>(length) > base.original_length ? far : near)[pair];
      },
      rope.get("attention_factor",
               std::sqrt(1 + std::log(std::max(factor, 1.0)) / std::log(base.original_length))),
      static_cast<int64_t>(base.original_length), /*restarts=*/true};
}

double rotated_share(const Fields& rope, double fallback) {
  const double share = positive(rope, "partial_rotary_factor", fallback);
  if (share > 1) rope.refuse("partial_rotary_factor", "it must be at most 1");
  return share;
}

// The pairs and frequencies are those of a whole head, but only the fastest pairs turn.
Rope::Scaling proportional(const Fields& rope, const Unscaled& base) {
  const auto turning = static_cast<int64_t>(rotated_share(rope, 1) * base.width / 2);
  return {[=, factor = positive(rope, "factor", 1)](int64_t pair, int64_t /*length*/) {
    return pair < turning ? base.frequency(pair) / factor : 0;
  }};
}

int64_t read_pairs(const Fields& rope, int64_t head_dim, const RopeTraits& traits) {
  const char* key = "partial_rotary_factor";
  const double share =
      type_of(rope) == "proportional" ? 1 : rotated_share(rope, traits.partial_rotary_factor.value_or(1));
  if (share != 1 && !traits.partial_rotary_factor) rope.refuse(key, "this family rotates whole heads");
  const auto width = static_cast<int64_t>(static_cast<double>(head_dim) * share);
  require(width > 0 && width % 2 == 0, rope.source(), ": RoPE would turn ", width,
          " values of each head, but needs an even number; set \"head_dim\" or \"", key, "\"");
  return width / 2;
}

Rope::Scaling read_scaling(const Fields& rope, int64_t pairs, int64_t max_positions,
                           const RopeTraits& traits) {
  const auto max_length = static_cast<double>(max_positions);
  const Unscaled base{positive(rope, "rope_theta", traits.theta), 2 * static_cast<double>(pairs), max_length,
                      positive(rope, "original_max_position_embeddings", max_length)};
  const std::string type = type_of(rope);
  if (type == "default" || type == "linear") {
    const double factor = type == "linear" ? positive(rope, "factor") : 1;
    return {[=](int64_t pair, int64_t /*length*/) { return base.frequency(pair) / factor; }};
  }
  if (type == "dynamic") return dynamic(rope, base);
  if (type == "llama3") return llama3(rope, base);
  if (type == "longrope" || (traits.old_longrope_names && (type == "su" || type == "yarn"))) {
    return longrope(rope, base);
  }
  if (type == "yarn") return yarn(rope, base);
  if (type == "proportional") return proportional(rope, base);
  rope.refuse(type_key(rope),
              "the supported types are default, linear, dynamic, llama3, yarn, longrope and proportional");
}

std::optional<Rope::QueryScale> read_query_scale(const Fields& rope, int64_t max_positions) {
  const double beta = rope.get("llama_4_scaling_beta", 0.0);
  if (beta == 0) return std::nullopt;
  return Rope::QueryScale{beta, rope.size("original_max_position_embeddings", max_positions)};
}

}  // namespace

Rope::Rope(const Fields& config, int64_t head_dim, int64_t max_positions, const RopeTraits& traits,
           const std::string& layer_type)
    : parameters_(gather_parameters(config, layer_type)),
      head_dim_(head_dim),
      pairs_(read_pairs(parameters_, head_dim, traits)),
      scaling_(read_scaling(parameters_, pairs_, max_positions, traits)),
      interleaved_(traits.interleaved),
      query_scale_(traits.scales_queries ? read_query_scale(parameters_, max_positions) : std::nullopt) {}

ops::Rotation Rope::rotation(std::span<const SequenceSpan> spans) const {
  std::vector<float> cosines, sines, frequencies(pairs_);
  const auto attention_factor = static_cast<float>(scaling_.attention_factor);
  for (const SequenceSpan& span : spans) {
    for (int64_t position = span.positions.begin; position < span.positions.end; ++position) {
      if (position == span.positions.begin || position >= span.length) {
        for (int64_t pair = 0; pair < pairs_; ++pair) {
          frequencies[pair] =
              static_cast<float>(scaling_.frequency(pair, std::max(span.length, position + 1)));
        }
      }
      for (const float frequency : frequencies) {
        // The product is taken in fp32, as in the training of these models.
        const float angle = static_cast<float>(position) * frequency;
        cosines.push_back(std::cos(angle) * attention_factor);
        sines.push_back(std::sin(angle) * attention_factor);
      }
    }
  }
  const auto table = [&](const std::vector<float>& values) {
    return accelerator::upload(values).view({-1, pairs_});
  };
  return {table(cosines), table(sines), head_dim_, interleaved_};
}

at::Tensor Positions::ids(int64_t offset) const {
  std::vector<int64_t> ids;
  for (const SequenceSpan& span : spans_) {
    for (int64_t i = span.positions.begin; i < span.positions.end; ++i) ids.push_back(i + offset);
  }
  return accelerator::upload(ids);
}

const ops::Rotation& Positions::rotation(const Rope& rope) const {
  if (!rotations_.contains(&rope)) rotations_.emplace(&rope, rope.rotation(spans_));
  return rotations_.at(&rope);
}

const ops::Rotation& Positions::query_rotation(const Rope& rope) const {
  if (!rope.query_scale()) return rotation(rope);
  if (query_rotations_.contains(&rope)) return query_rotations_.at(&rope);
  const auto [beta, interval] = *rope.query_scale();
  std::vector<float> scales;
  for (const SequenceSpan& span : spans_) {
    for (int64_t position = span.positions.begin; position < span.positions.end; ++position) {
      const int64_t intervals = position / interval;
      scales.push_back(static_cast<float>(1 + beta * std::log1p(intervals)));
    }
  }
  const at::Tensor column = accelerator::upload(scales).unsqueeze(1);
  ops::Rotation scaled = rotation(rope);
  ensure(2 * rope.pairs() == scaled.head_dim, "the scale of the queries needs RoPE on whole heads");
  scaled.cos = scaled.cos * column;
  scaled.sin = scaled.sin * column;
  return query_rotations_[&rope] = scaled;
}

// The bias is each head's slope times the key's position. With n the largest power of two up to the head
// count, the first n slopes halve every n / 8 heads, and the other heads take the values in between.
const at::Tensor& Positions::alibi(int64_t num_heads, int64_t head_dim) const {
  at::Tensor& bias = biases_[{num_heads, head_dim}];
  if (bias.defined()) return bias;
  const auto regular = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(num_heads)));
  std::vector<float> slopes;
  for (int64_t head = 0; head < num_heads; ++head) {
    const double steps =
        head < regular ? static_cast<double>(head + 1) : static_cast<double>(head - regular) + 0.5;
    slopes.push_back(static_cast<float>(std::exp2(-8 * steps / static_cast<double>(regular))));
  }
  int64_t length = 0;
  for (const SequenceSpan& span : spans_) length = std::max(length, span.positions.end);
  // Falcon was trained with these products rounded to bf16, and then scaled like the scores.
  const at::Tensor rounded =
      at::tensor(slopes, at::kFloat).to(at::kBFloat16).unsqueeze(1) * at::arange(length, at::kLong);
  bias = accelerator::upload(rounded).to(at::kFloat) / std::sqrt(head_dim);
  return bias;
}

}  // namespace shoal::nn
