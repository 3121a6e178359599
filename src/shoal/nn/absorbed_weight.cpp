#include "shoal/nn/absorbed_weight.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/error.h"

namespace shoal::nn {
namespace {

// Multiplies every head of x [tokens, heads, inputs] by the same matrix.
at::Tensor multiply_each_head(const at::Tensor& x, const ops::PackedWeight& weight) {
  return ops::linear(x.flatten(0, 1), weight).unflatten(0, {x.size(0), x.size(1)});
}

ops::PackedWeight pack_in_fp32(const at::Tensor& matrix) {
  ops::PackedWeight packed(matrix.size(0), matrix.size(1), DType::Fp32);
  packed.set_rows(0, matrix);
  return packed;
}

}  // namespace

at::Tensor AbsorbedWeight::absorb_keys(const at::Tensor& queries, const AdapterMap& adapters) const {
  if (updates_.empty()) return base().keys_transposed.multiply(queries);
  const std::vector<AdapterMap::Run> runs = adapters.runs(queries.size(0));
  // DoRA's gains scale the keys' elements, which is the same as scaling the query's.
  const at::Tensor scaled = queries.clone();
  for (const auto& [adapter, rows] : runs) {
    const Update* own = update(adapter);
    if (own != nullptr && own->key_gains.defined())
      scaled.slice(0, rows.begin, rows.end).mul_(own->key_gains);
  }
  at::Tensor absorbed = base().keys_transposed.multiply(scaled);
  for (const auto& [adapter, rows] : runs) {
    const Update* own = update(adapter);
    if (own == nullptr) continue;
    const at::Tensor low_rank = own->up.keys_transposed.multiply(scaled.slice(0, rows.begin, rows.end));
    absorbed.slice(0, rows.begin, rows.end).add_(multiply_each_head(low_rank, own->down_transposed));
  }
  return absorbed;
}

at::Tensor AbsorbedWeight::expand_values(const at::Tensor& latents, const AdapterMap& adapters) const {
  at::Tensor values = base().values.multiply(latents);
  for (const auto& [adapter, rows] : adapters.runs(latents.size(0))) {
    const Update* own = update(adapter);
    if (own == nullptr) continue;
    const at::Tensor part = values.slice(0, rows.begin, rows.end);
    part.add_(own->up.values.multiply(multiply_each_head(latents.slice(0, rows.begin, rows.end), own->down)));
    if (own->value_gains.defined()) part.mul_(own->value_gains);
    if (own->value_bias.defined()) part.add_(own->value_bias);  // The softmax's weights sum to 1.
  }
  return values;
}

void AbsorbedWeight::pack_base(const layout::TensorSpec& spec, const ops::WeightFormat& format,
                               const Packing& packing) {
  require(
      !spec.split.cuts() || spec.split.style == layout::Style::Column, "generation needs ", spec.name,
      " whole or split by heads; let the tensor-parallel plan split all of that attention block, or none");
  base_ = pack_heads(output_width(spec), input_width(spec), format,
                     [&](layout::Range rows) { return packing.read_rows(spec, rows); });
}

void AbsorbedWeight::pack_adapters(const layout::TensorSpec& spec, const Packing& packing) {
  const auto part_of_heads = [&](const at::Tensor& vector, int64_t first, int64_t count) {
    if (!vector.defined()) return vector;
    return vector.view({-1, sizes_.key + sizes_.value}).narrow(1, first, count).to(accelerator::device());
  };
  for (AdapterId adapter = kOwnAdapter; adapter < packing.adapters; ++adapter) {
    const std::optional<ops::LoraUpdate> read = packing.read_update(spec, /*index=*/0, adapter);
    if (!read) continue;
    const auto read_up = [&](layout::Range rows) { return read->up.slice(0, rows.begin, rows.end); };
    updates_.emplace(adapter,
                     Update{.down = pack_in_fp32(read->down),
                            .down_transposed = pack_in_fp32(read->down.t()),
                            .up = pack_heads(read->up.size(0), read->up.size(1), DType::Fp32, read_up),
                            .key_gains = part_of_heads(read->gains, 0, sizes_.key),
                            .value_gains = part_of_heads(read->gains, sizes_.key, sizes_.value),
                            .value_bias = part_of_heads(read->bias, sizes_.key, sizes_.value)});
  }
}

AbsorbedWeight::Heads AbsorbedWeight::pack_heads(
    int64_t rows, int64_t inputs, const ops::WeightFormat& format,
    const std::function<at::Tensor(layout::Range rows)>& read_rows) const {
  const int64_t height = sizes_.key + sizes_.value, count = rows / height;
  Heads heads{{count, inputs, sizes_.key, format}, {count, sizes_.value, inputs, format}};
  for (int64_t head = 0; head < count; ++head) {
    const at::Tensor own = read_rows({head * height, (head + 1) * height});
    heads.keys_transposed.set_head(head, own.slice(0, 0, sizes_.key).t());
    heads.values.set_head(head, own.slice(0, sizes_.key));
  }
  return heads;
}

const AbsorbedWeight::Heads& AbsorbedWeight::base() const {
  ensure(base_.has_value(), "latent attention is not packed; pack the model before generating");
  return *base_;
}

const AbsorbedWeight::Update* AbsorbedWeight::update(AdapterId adapter) const {
  const auto found = updates_.find(adapter);
  return found == updates_.end() ? nullptr : &found->second;
}

}  // namespace shoal::nn
