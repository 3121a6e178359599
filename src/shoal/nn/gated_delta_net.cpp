#include "shoal/nn/gated_delta_net.h"

#include "shoal/backend/ops/activation.h"
#include "shoal/backend/ops/causal_conv.h"
#include "shoal/core/parallel.h"

namespace shoal::nn {
namespace {

std::vector<Linear::Part> qkvz_parts(const std::string& prefix, const GatedDeltaNetSpec& spec) {
  return parts_named(prefix,
                     spec.interleaved ? std::vector<std::string>{"in_proj_qkvz"}
                                      : std::vector<std::string>{"in_proj_qkv", "in_proj_z"},
                     {spec.heads.row_width(), spec.heads.value_width()});
}

std::vector<Linear::Part> ba_parts(const std::string& prefix, const GatedDeltaNetSpec& spec) {
  return parts_named(prefix,
                     spec.interleaved ? std::vector<std::string>{"in_proj_ba"}
                                      : std::vector<std::string>{"in_proj_b", "in_proj_a"},
                     {spec.heads.value_heads, spec.heads.value_heads});
}

ops::DeltaHeads with_value_heads(const ops::DeltaHeads& all, int64_t count) {
  return {ceil_div(count, all.group()), count, all.key_dim, all.value_dim};
}

}  // namespace

GatedDeltaNet::GatedDeltaNet(const Scope& scope, const GatedDeltaNetSpec& spec)
    : spec_(spec),
      layer_(scope.layer),
      qkvz_(scope.table, qkvz_parts(scope.prefix + spec.prefix, spec), {scope.hidden_size}),
      ba_(scope.table, ba_parts(scope.prefix + spec.prefix, spec),
          {.inputs = scope.hidden_size, .use = layout::Use::Decay}),
      conv_weight_(scope.table.add_vector({scope.prefix + spec.prefix + "conv1d.weight",
                                           {spec.heads.row_width(), 1, spec.conv_taps},
                                           layout::Role::Convolution})),
      // It is exponentiated twice, so rounding it to bf16 would change how fast a head forgets.
      a_log_(scope.table.add_vector({.name = scope.prefix + spec.prefix + "A_log",
                                     .shape = {spec.heads.value_heads},
                                     .role = layout::Role::Vector,
                                     .fill = layout::Fill::Zeros,
                                     .keeps_fp32 = true})),
      dt_bias_(scope.table.add_vector({scope.prefix + spec.prefix + "dt_bias",
                                       {spec.heads.value_heads},
                                       layout::Role::Vector,
                                       layout::Fill::Ones})),
      norm_(scope.table, scope.prefix + spec.prefix, spec.norm, spec.heads.value_dim),
      output_(scope.table, {{scope.prefix + spec.prefix + "out_proj", scope.hidden_size}},
              {spec.heads.value_width()}),
      heads_(with_value_heads(spec.heads, output_.inputs().size() / spec.heads.value_dim)),
      first_value_head_(output_.inputs().begin / spec.heads.value_dim) {}

at::Tensor GatedDeltaNet::forward(const at::Tensor& x, const ForwardContext& context) const {
  const auto [qkv, z, b, a] = project(x, context);
  const auto local = [&](const Vector& vector) {
    return vector.get(context).tracked_fp32().narrow(0, first_value_head_, heads_.value_heads);
  };
  const at::Tensor conv_weight = local_conv_weight(context);
  ops::DeltaRule rule{.heads = heads_, .a = a, .b = b, .a_log = local(a_log_), .dt_bias = local(dt_bias_)};
  at::Tensor mixed;
  if (context.is_generation()) {
    mixed = mix_cached(rule, {qkv, a, b}, conv_weight, *context.attention_metadata);
  } else {
    rule.qkv = ops::causal_conv(qkv, conv_weight, context.offsets);
    mixed = ops::gated_delta_rule(rule, context.offsets);
  }
  return output_(gate({z, norm_(mixed, context)}, ops::Activation::Silu), context)[0];
}

// `inputs` are the convolution's input, a and b.
at::Tensor GatedDeltaNet::mix_cached(ops::DeltaRule rule, const ops::Tensors& inputs,
                                     const at::Tensor& conv_weight, const AttentionMetadata& metadata) const {
  const at::Tensor& slots = metadata.cache.states(layer_);
  const auto advance = [&](std::span<const layout::PagedChunk> chunks, const ops::Tensors& rows) {
    rule.qkv = ops::causal_conv(rows[0], conv_weight, {slots.slice(1, heads_.state_size()), chunks});
    rule.a = rows[1];
    rule.b = rows[2];
    return ops::gated_delta_rule(rule, {slots.slice(1, 0, heads_.state_size()), chunks});
  };
  const auto replay = metadata.cache.deferred_tokens(layer_).exchange(metadata.chunks, inputs);
  if (!replay.chunks.empty()) advance(replay.chunks, replay.inputs);
  return advance(metadata.chunks, inputs);
}

GatedDeltaNet::Projections GatedDeltaNet::project(const at::Tensor& x, const ForwardContext& context) const {
  const ops::Tensors qkvz = qkvz_(x, context), ba = ba_(x, context);
  if (!spec_.interleaved) return {qkvz[0], qkvz[1], ba[0], ba[1]};
  const auto separate = [&](const at::Tensor& fused, at::IntArrayRef widths) {
    ops::Tensors parts = fused.unflatten(1, {heads_.key_heads, -1}).split_with_sizes(widths, 2);
    for (at::Tensor& part : parts) part = part.contiguous().flatten(1);
    return parts;
  };
  const int64_t values = heads_.group() * heads_.value_dim;
  const ops::Tensors wide = separate(qkvz[0], {heads_.key_dim, heads_.key_dim, values, values});
  const ops::Tensors narrow = separate(ba[0], {heads_.group(), heads_.group()});
  return {at::cat({wide[0], wide[1], wide[2]}, 1), wide[3], narrow[0], narrow[1]};
}

at::Tensor GatedDeltaNet::local_conv_weight(const ForwardContext& context) const {
  const ops::DeltaHeads& all = spec_.heads;
  at::Tensor whole = conv_weight_.get(context).tracked_fp32().squeeze(1);
  if (heads_.value_heads == all.value_heads) return whole;
  return at::cat({whole.narrow(0, all.query_of(first_value_head_), heads_.key_width()),
                  whole.narrow(0, all.key_of(first_value_head_), heads_.key_width()),
                  whole.narrow(0, all.value_of(first_value_head_), heads_.value_width())});
}

bool GatedDeltaNet::describe(Description& description) const {
  using enum tensor_parallel::LayerKind;
  using tensor_parallel::HeadRows;
  // Several value heads share a key head, just as several of attention's query heads do.
  const ops::DeltaHeads& all = spec_.heads;
  tensor_parallel::Region region{
      .axis = tensor_parallel::Region::Axis::Heads,
      .geometry = {all.value_heads, all.key_heads, all.key_dim, spec_.interleaved}};
  const HeadRows key{KeyOrValue, all.key_dim}, value{Query, all.value_dim}, scalar{Query, 1};
  if (spec_.interleaved) {
    qkvz_.join(region, {FusedQkv});
    region.members.back().fused = {key, key, value, value};
    ba_.join(region, {FusedQkv});
    region.members.back().fused = {scalar, scalar};
  } else {
    qkvz_.join(region, {FusedQkv, Query});
    region.members.front().fused = {key, key, value};
    ba_.join(region, {Query, Query});
  }
  output_.join(region, {Output});
  description.regions.push_back(std::move(region));
  description.cache.states[layer_] = heads_.state_size() + (spec_.conv_taps - 1) * heads_.row_width();
  describe_memory(description);
  const bool gates_need_input = ba_.describe(description);
  return qkvz_.describe(description) || gates_need_input;
}

void GatedDeltaNet::describe_memory(Description& description) const {
  const double value = description.value_bytes();
  const double row = heads_.row_width(), values = heads_.value_width();
  const double keys = heads_.value_heads * heads_.key_dim, state = heads_.state_size();
  // The convolution's input and output, the gate's two inputs, and four numbers for each head's β and decay.
  description.save(2 * value * (row + values) + 4 * kFp32Bytes * heads_.value_heads);
  norm_.describe(description, values, /*output_is_needed=*/false);
  // On the CPU, backward recomputes the gated values instead of saving them.
  if (output_.describe(description) && description.on_gpu) description.save(value * values);
  if (description.on_gpu) {
    // Backward runs the plain form again, and then holds all of its fp32 tensors.
    const double within_chunks = heads_.value_heads * ops::kPlainDeltaChunk;
    description.need_scratch(kFp32Bytes *
                             (12 * keys + 7 * values + 7 * within_chunks + state / ops::kPlainDeltaChunk));
  } else {
    description.save(kFp32Bytes * state / kernels::ChunkedDeltaRule::kSavedEvery);
    description.need_scratch(value * row + (heads_.group() > 1 ? 2 * kFp32Bytes * keys : 0));
  }
}

}  // namespace shoal::nn
