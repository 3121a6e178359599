#include "shoal/nn/weight.h"

#include <numeric>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/ops/functional.h"

namespace shoal::nn {

Weight::Weight(std::vector<Part> parts, int64_t experts, std::optional<DType> packed_only,
               const Adapter* adapter)
    : parts_(std::move(parts)), experts_(experts), packed_only_(packed_only) {
  for (const Part& part : parts_) {
    widths_.push_back(output_width(part.front()->spec()));
    std::vector<const LoraFactors*>& factors = factors_.emplace_back();
    for (const ops::Parameter* matrix : part) {
      factors.push_back(adapter == nullptr ? nullptr : adapter->factors_of(matrix->spec().name));
    }
  }
}

std::pair<const layout::TensorSpec&, int64_t> Weight::locate(size_t part, int64_t expert) const {
  const bool stacked = parts_[part].size() == 1;
  return {parts_[part][stacked ? 0 : expert]->spec(), stacked ? expert : 0};
}

layout::Range Weight::outputs_of(size_t part) const {
  const int64_t first = std::reduce(widths_.begin(), widths_.begin() + static_cast<int64_t>(part));
  return {first, first + widths_[part]};
}

at::Tensor Weight::lora_norms(size_t part, const TensorGroup& group) const {
  const auto read_rows = [&](layout::Range rows) {
    return packed_only_ ? packed_rows(part, rows) : parameter(part).value().slice(0, rows.begin, rows.end);
  };
  return lora(part)->norms(spec(part), read_rows, group);
}

at::Tensor Weight::packed_rows(size_t part, layout::Range rows) const {
  const bool transposed = spec(part).transposed;
  const layout::Range outputs = transposed ? layout::Range{0, widths_[part]} : rows;
  const layout::Range inputs = transposed ? rows : layout::Range{0, input_width(spec(part))};
  const int64_t first = outputs_of(part).begin;
  const at::Tensor ids = at::arange(first + outputs.begin, first + outputs.end,
                                    accelerator::options(DType::Fp32).dtype(at::kLong));
  const ops::PackedWeight& matrix = packed().front();
  const at::Tensor values =
      matrix.rows(ids).narrow(1, matrix.used_inputs().begin + inputs.begin, inputs.size());
  return (transposed ? values.t() : values).contiguous();
}

at::Tensor Weight::linear(const at::Tensor& x, size_t part, ops::Parameter* bias,
                          const ops::ForwardOptions& options) const {
  if (!packed_only_) return ops::linear(x, parameter(part), bias, /*scale=*/1, options);
  return ops::differentiable_linear(x, packed().front(), outputs_of(part), bias, options);
}

at::Tensor Weight::grouped_base(const ops::ExpertGroups& groups, const at::Tensor& x, size_t part,
                                const ForwardContext& context) const {
  if (!packed_only_) return groups.linear(x, parts_[part], forward_options(context));
  ops::Tensors rows = groups.split(x);
  for (int64_t i = 0; i < experts_; ++i) {
    rows[i] =
        ops::differentiable_linear(rows[i], packed()[i], outputs_of(part), nullptr, forward_options(context));
  }
  return at::cat(rows);
}

at::Tensor Weight::packed_product(int64_t expert, const at::Tensor& x,
                                  std::span<const AdapterId> adapters) const {
  std::vector<ops::PackedLora::Run> runs;
  for (int64_t row = 0, end = 0; row < x.size(0); row = end) {
    while (end < x.size(0) && adapters[end] == adapters[row]) ++end;
    if (const ops::PackedLora* lora = packed_lora(adapters[row], expert)) runs.push_back({lora, {row, end}});
  }
  at::Tensor product = ops::linear(x, packed()[expert]);
  ops::PackedLora::apply(runs, x, product);
  return product;
}

ops::Tensors Weight::grouped_linear(const ops::ExpertGroups& groups, const at::Tensor& x,
                                    const ForwardContext& context,
                                    std::span<const AdapterId> adapters) const {
  if (context.is_generation()) {
    ops::Tensors products;
    const ops::Tensors rows = groups.split(x);
    for (int64_t expert = 0; expert < experts_; ++expert) {
      if (rows[expert].size(0) == 0) continue;
      products.push_back(packed_product(expert, rows[expert], adapters));
      adapters = adapters.subspan(rows[expert].size(0));
    }
    return at::cat(products).split_with_sizes(widths_, 1);
  }
  ops::Tensors products;
  for (size_t part = 0; part < parts_.size(); ++part) {
    at::Tensor& product = products.emplace_back(grouped_base(groups, x, part, context));
    if (context.adapters.is_off()) continue;
    if (std::ranges::count(factors_[part], nullptr) == std::ssize(factors_[part])) continue;
    product = (product + expert_updates(groups, x, factors_[part], widths_[part])).to(x.scalar_type());
  }
  return products;
}

at::Tensor Weight::rows(const at::Tensor& ids, const ForwardContext& context,
                        std::optional<int64_t> padding_id) const {
  if (context.is_generation()) return packed().front().rows(ids);
  const at::Tensor found =
      packed_only_ ? packed().front().rows(ids) : ops::embedding(ids, parameter(), padding_id);
  if (context.rounds_as_generation) return found.to(at::kFloat);
  return packed_only_ ? found.to(accelerator::scalar_type(*packed_only_)) : found;
}

std::span<const ops::PackedWeight> Weight::packed() const {
  ensure(!packed_.empty(), spec().name, " is not packed; pack the model before generating");
  return packed_;
}

std::vector<ops::PackedLora::Run> Weight::packed_loras(const AdapterMap& adapters, int64_t rows) const {
  std::vector<ops::PackedLora::Run> runs;
  if (loras_.empty()) return runs;
  for (const AdapterMap::Run& run : adapters.runs(rows)) {
    if (const ops::PackedLora* lora = packed_lora(run.adapter, /*expert=*/0))
      runs.push_back({lora, run.rows});
  }
  return runs;
}

bool Weight::has_packed_lora(AdapterId adapter) const {
  const auto first = loras_.lower_bound({adapter, 0});
  return first != loras_.end() && first->first.first == adapter;
}

const ops::PackedLora* Weight::packed_lora(AdapterId adapter, int64_t expert) const {
  const auto found = loras_.find({adapter, expert});
  return found == loras_.end() ? nullptr : &found->second;
}

void Weight::pack_base(const Packing& packing) {
  if (!packed_.empty()) return;
  // If an adapter's change to any of the matrices needs fp32, all of them are stored in it.
  ops::WeightFormat format = format_for(spec(), packing.format);
  for (const Part& part : parts_) {
    for (const ops::Parameter* matrix : part) {
      if (!format.quant_config && packing.dtype_of(matrix->spec()) != packing.format.dtype)
        format.dtype = DType::Fp32;
    }
  }
  if (absorbed_) return absorbed_->pack_base(spec(), format, packing);
  const auto stored = [&](const layout::TensorSpec& matrix) {
    return packing.reads_any_shard ? in_whole_groups(matrix, format) : matrix;
  };
  const layout::TensorSpec held = stored(spec());
  std::vector<ops::PackedWeight> packed =
      ops::PackedWeight::stack(experts_, outputs_of(parts_.size() - 1).end, input_width(held), format);
  for (int64_t expert = 0; expert < experts_; ++expert) {
    for (size_t i = 0; i < parts_.size(); ++i) {
      const auto [matrix, index] = locate(i, expert);
      packing.fill(packed[expert], outputs_of(i).begin, stored(matrix), index);
    }
    if (input_width(held) != input_width(spec())) {
      const int64_t first = spec().split.own().front().begin - held.split.own().front().begin;
      packed[expert].use_inputs({first, first + input_width(spec())});
    }
    if (packing.compresses && !packed_only_) packed[expert].compress();
  }
  was_paired_ = packed.front().is_paired();
  packed_ = std::move(packed);
  packed_dtype_ = packing.format.dtype;
}

void Weight::pack_adapters(const Packing& packing) {
  if (absorbed_) return absorbed_->pack_adapters(spec(), packing);
  for (AdapterId adapter = kOwnAdapter; adapter < packing.adapters; ++adapter) {
    for (int64_t expert = 0; expert < experts_; ++expert) {
      std::vector<ops::PackedLora::Part> updates;
      for (size_t i = 0; i < parts_.size(); ++i) {
        const auto [matrix, index] = locate(i, expert);
        updates.emplace_back(widths_[i], packing.read_update(matrix, index, adapter));
      }
      if (std::ranges::any_of(updates, [](const auto& update) { return update.second.has_value(); }))
        loras_.emplace(std::pair(adapter, expert), updates);
    }
  }
}

void Weight::drop_packed() {
  if (!packed_only_) packed_.clear();
  loras_.clear();
  if (!absorbed_) return;
  absorbed_->drop_base();
  absorbed_->drop_adapters();
}

ops::Parameter& Vector::packed() const {
  ensure(packed_ != nullptr, parameter().spec().name, " is not packed; pack the model before generating");
  return *packed_;
}

void Vector::pack(const Packing& packing) {
  ops::Tensors parts;
  for (const ops::Parameter* part : parts_) {
    const layout::TensorSpec& spec = part->spec();
    const at::Tensor rounded =
        packing.read_rows(spec, {0, stored_rows(spec)}).to(accelerator::scalar_type(packing.dtype_of(spec)));
    parts.push_back(rounded.view(spec.shape).to(accelerator::options(DType::Fp32)));
  }
  const at::Tensor values = at::cat(parts);
  if (packed_offset_ != 0) values.add_(packed_offset_);
  packed_ = std::make_unique<ops::Parameter>(
      layout::TensorSpec{.name = parameter().spec().name, .shape = values.sizes().vec(), .trainable = false});
  packed_->bind(values, {});
}

}  // namespace shoal::nn
