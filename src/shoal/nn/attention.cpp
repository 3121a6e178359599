#include "shoal/nn/attention.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/ops/attention.h"
#include "shoal/core/parallel.h"

namespace shoal::nn {
namespace {

std::vector<Linear::Part> qkv_parts(const std::string& prefix, const AttentionSpec& spec) {
  const int64_t kv_width = spec.num_kv_heads * spec.head_dim;
  std::vector<Linear::Part> parts =
      parts_named(prefix, spec.qkv, {spec.num_heads * spec.head_dim, kv_width, kv_width});
  for (Linear::Part& part : parts) part.heads = part.outputs / spec.head_dim;
  return parts;
}

void round_rows_without_adapter(const at::Tensor& x, const ForwardContext& context) {
  const DType dtype = context.attention_metadata->base_dtype;
  if (dtype == DType::Fp32) return;
  for (const auto& [adapter, rows] : context.adapters.runs(x.size(0))) {
    if (adapter != kNoAdapter) continue;
    const at::Tensor own = x.slice(0, rows.begin, rows.end);
    own.copy_(own.to(accelerator::scalar_type(dtype)));
  }
}

}  // namespace

Attention::Attention(const Scope& scope, const AttentionSpec& spec)
    : spec_(spec),
      layer_(scope.layer),
      qkv_(scope.table, qkv_parts(scope.prefix + spec.prefix, spec),
           {scope.hidden_size, spec.qkv_bias, spec.transposed, layout::Use::QueryKeyValue}),
      query_norm_(Norm::build(scope.table, scope.prefix + spec.prefix, spec.query_norm, spec.head_dim)),
      key_norm_(Norm::build(scope.table, scope.prefix + spec.prefix, spec.key_norm, spec.head_dim)),
      output_(scope.table, {{scope.prefix + spec.prefix + spec.output, scope.hidden_size}},
              {spec.num_heads * spec.head_dim, spec.output_bias, spec.transposed}),
      local_heads_{output_.inputs().begin / spec.head_dim, output_.inputs().end / spec.head_dim},
      local_kv_heads_(ceil_div(local_heads_.size(), spec.num_heads / spec.num_kv_heads)),
      dropout_{scope.prefix + spec.prefix + "weights", spec.dropout} {}

at::Tensor Attention::forward(const at::Tensor& x, const ForwardContext& context) const {
  ops::Tensors qkv = qkv_(x, context);
  if (qkv.size() == 1) qkv = split_fused(qkv[0]);
  const auto norm_and_rotate = [&](const at::Tensor& heads, const std::optional<Norm>& norm) {
    const at::Tensor normed = norm ? (*norm)(heads, context) : heads;
    return spec_.rope ? ops::rotate(normed, context.positions.rotation(*spec_.rope)) : normed;
  };
  const at::Tensor queries = norm_and_rotate(qkv[0], query_norm_);
  const at::Tensor keys = norm_and_rotate(qkv[1], key_norm_);
  const at::Tensor key_bias = spec_.alibi ? context.positions.alibi(spec_.num_heads, spec_.head_dim)
                                                .narrow(0, local_heads_.begin, local_heads_.size())
                                          : at::Tensor();
  if (context.is_generation()) {
    const AttentionMetadata& metadata = *context.attention_metadata;
    for (const at::Tensor& cached : {keys, qkv[2]}) round_rows_without_adapter(cached, context);
    ops::PagedAttention paged = metadata.paged(layer_, spec_.scale);
    paged.key_bias = key_bias;
    paged.softcap = spec_.softcap;
    return output_(ops::paged_attention(queries, keys, qkv[2], metadata.cache.kv(layer_).pages, paged),
                   context)[0];
  }
  ops::AttentionShape shape{context.offsets, spec_.head_dim, spec_.scale, spec_.window, key_bias};
  shape.softcap = spec_.softcap;
  if (dropout_.is_active(context)) {
    shape.dropout = dropout_.rate;
    for (const RandomKey& key : dropout_.keys(context)) {
      for (int64_t head = local_heads_.begin; head < local_heads_.end; ++head)
        shape.noise.push_back(key.with(head));
    }
  }
  return output_(ops::attention(queries, keys, qkv[2], shape), context)[0];
}

ops::Tensors Attention::split_fused(const at::Tensor& qkv) const {
  const int64_t groups = spec_.interleaved_qkv ? local_kv_heads_ : 1;
  const int64_t kv_width = local_kv_heads_ / groups * spec_.head_dim;
  ops::Tensors parts =
      qkv.unflatten(1, {groups, -1})
          .split_with_sizes({local_heads_.size() / groups * spec_.head_dim, kv_width, kv_width}, 2);
  for (at::Tensor& part : parts) part = groups == 1 ? part.squeeze(1) : part.contiguous().flatten(1);
  return parts;
}

bool Attention::describe(Description& description) const {
  using enum tensor_parallel::LayerKind;
  tensor_parallel::Region region{
      .axis = tensor_parallel::Region::Axis::Heads,
      .geometry = {spec_.num_heads, spec_.num_kv_heads, spec_.head_dim, spec_.interleaved_qkv}};
  qkv_.join(region,
            spec_.qkv.size() == 1 ? std::vector{FusedQkv} : std::vector{Query, KeyOrValue, KeyOrValue});
  output_.join(region, {Output});
  description.regions.push_back(std::move(region));
  description.cache.kv[layer_] = {local_kv_heads_, spec_.head_dim, spec_.window};
  // The layers that share a Rope share its cosines and sines, which are counted with the root unit.
  if (spec_.rope && description.ropes.insert(spec_.rope.get()).second) {
    description.activations.front().saved.per_token += kFp32Bytes * spec_.head_dim;
  }
  describe_memory(description);
  return qkv_.describe(description);
}

void Attention::describe_memory(Description& description) const {
  const double value = description.value_bytes();
  const double heads = local_heads_.size();
  const double queries = heads * spec_.head_dim;
  const double keys = local_kv_heads_ * spec_.head_dim;
  if (query_norm_) query_norm_->describe(description, queries, /*output_is_needed=*/false);
  if (key_norm_) key_norm_->describe(description, keys, /*output_is_needed=*/false);
  const bool output_is_needed = output_.describe(description);
  const bool has_dropout = spec_.dropout > 0;
  const bool has_cap = spec_.softcap > 0;
  if (!spec_.alibi && (!description.on_gpu || (value < kFp32Bytes && !has_dropout && !has_cap))) {
    // The fused kernels save the queries, keys, values and output, and each head's log-sum-exp.
    description.save(2 * value * (queries + keys) + kFp32Bytes * heads);
    description.need_scratch((2 * value + 2 * kFp32Bytes) * queries);
    return;
  }
  // ATen's attention takes fp32 copies, with the KV heads repeated for each query head, and saves any mask.
  description.save((4 * kFp32Bytes + (output_is_needed ? value : 0)) * queries);
  description.need_scratch(4 * kFp32Bytes * queries);
  Activations& memory = description.current();
  if (has_cap) memory.saved.per_pair += kFp32Bytes * heads;  // The hyperbolic tangents of the scores.
  if (has_dropout) {
    // It saves the probabilities before and after dropout, and the mask. Drawing that takes three int64
    // tensors.
    memory.saved.per_pair += (2 * kFp32Bytes + 1) * heads;
    memory.scratch.per_pair = 3 * kIndexBytes * heads;
  } else if (has_cap) {
    // It saves the probabilities. Forward has two more tensors of their size: the scores with and without the
    // mask.
    memory.saved.per_pair += kFp32Bytes * heads;
    memory.scratch.per_pair = 2 * kFp32Bytes * heads;
  } else if (spec_.alibi || spec_.window) {
    memory.saved.per_pair += kFp32Bytes * (spec_.alibi ? heads : 1);
  }
}

}  // namespace shoal::nn
