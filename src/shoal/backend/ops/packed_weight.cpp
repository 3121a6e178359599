#include "shoal/backend/ops/packed_weight.h"

#include "shoal/backend/accelerator/pair_multiplier.h"
#include "shoal/backend/kernels/cpu/packed_gemm.h"
#include "shoal/backend/kernels/cpu/packed_products.h"
#include "shoal/backend/ops/autograd.h"
#include "shoal/backend/ops/raw.h"
#include "shoal/core/parallel.h"

namespace shoal::ops {
namespace {

// The most weights that the plain form of a product dequantizes at once.
constexpr int64_t kDequantizedElements = 1 << 20;

bool uses_panels() { return accelerator::has_cpu_kernels(at::empty({0}, accelerator::options(DType::Fp32))); }

bool kernels_can_read(const at::Tensor& values) {
  const at::ScalarType type = values.scalar_type();
  return values.is_cpu() && (type == at::kFloat || type == at::kHalf || type == at::kBFloat16) &&
         (values.stride(0) == 1 || values.stride(1) == 1);
}

void check_input(const at::Tensor& x, const PackedWeight& weight) {
  ensure(x.dim() == 2 && x.size(1) == weight.inputs() && x.scalar_type() == at::kFloat, "a weight with ",
         weight.inputs(), " inputs cannot take ", x.scalar_type(), " ", x.sizes());
}

}  // namespace

PackedWeight::PackedWeight(int64_t outputs, int64_t inputs, const WeightFormat& format)
    : outputs_(outputs), inputs_(inputs), used_inputs_{0, inputs}, dtype_(format.dtype) {
  const at::TensorOptions options = accelerator::options(format.dtype);
  if (outputs * inputs > 0 && uses_panels()) {
    const int64_t width = kernels::panel_width();
    storage_ =
        at::empty({ceil_div(outputs, width), width * format.row_bytes(inputs)}, options.dtype(at::kByte));
    if (outputs % width != 0) storage_.select(0, -1).zero_();
    packed_ = {{storage_.data_ptr(), format.dtype}, outputs, inputs, width, format.quant_config};
    packed_->is_paired = format.rounds_inputs && !format.quant_config && format.dtype == DType::Bf16 &&
                         inputs % 2 == 0 && kernels::has_paired_kernels();
  } else if (outputs * inputs > 0 && format.quant_config) {
    quantized_.emplace(outputs, inputs, *format.quant_config, format.dtype);
  } else {
    storage_ = at::empty({outputs, inputs}, options);
  }
}

std::vector<PackedWeight> PackedWeight::stack(int64_t count, int64_t outputs, int64_t inputs,
                                              const WeightFormat& format) {
  std::vector<PackedWeight> weights;
  if (uses_panels()) {
    for (int64_t i = 0; i < count; ++i) weights.emplace_back(outputs, inputs, format);
  } else {
    const PackedWeight all(count * outputs, inputs, format);
    for (int64_t i = 0; i < count; ++i) weights.push_back(all.part(i * outputs, outputs));
  }
  return weights;
}

PackedWeight PackedWeight::part(int64_t first, int64_t count) const {
  PackedWeight part = *this;
  part.outputs_ = count;
  if (quantized_) {
    part.quantized_ = quantized_->part(first, count);
  } else {
    part.storage_ = storage_.narrow(0, first, count);
  }
  return part;
}

void PackedWeight::set_rows(int64_t first, const at::Tensor& values) {
  ensure(values.dim() == 2 && values.size(1) == inputs_ && first >= 0 && first + values.size(0) <= outputs_,
         "cannot put ", values.sizes(), " at row ", first, " of [", outputs_, ", ", inputs_, "]");
  if (quantized_) {
    quantized_->part(first, values.size(0)).assign(values);
  } else if (!packed_) {
    storage_.narrow(0, first, values.size(0)).copy_(values.detach());
  } else if (values.numel() > 0) {
    const at::Tensor rows = kernels_can_read(values) ? values : values.to(at::kCPU, at::kFloat).contiguous();
    kernels::pack_rows(matrix_of(rows), first, *packed_);
  }
}

void PackedWeight::compress() {
  const std::optional<int64_t> bytes = packed_ ? kernels::compressed_bytes(*packed_) : std::nullopt;
  if (!bytes) return;
  at::Tensor smaller = at::empty({*bytes}, storage_.options());
  std::optional<kernels::Outliers> outliers =
      kernels::compress(*packed_, static_cast<std::byte*>(smaller.data_ptr()));
  if (!outliers) return;
  storage_ = std::move(smaller);
  outliers_ = std::make_shared<const kernels::Outliers>(std::move(*outliers));
  packed_->values = {storage_.data_ptr(), DType::Bf16};
  packed_->outliers = outliers_.get();
}

at::Tensor PackedWeight::rows(const at::Tensor& ids) const {
  if (quantized_) return quantized_->rows(ids);
  if (!packed_) return storage_.index_select(0, ids).to(at::kFloat);
  const at::Tensor listed = ids.to(at::kLong).contiguous();
  const std::span<const int64_t> wanted(listed.const_data_ptr<int64_t>(), listed.numel());
  for (const int64_t id : wanted) {
    ensure(id >= 0 && id < outputs_, "there is no row ", id, " among ", outputs_);
  }
  at::Tensor out = at::empty({listed.numel(), inputs_}, at::kFloat);
  kernels::unpack_rows(*packed_, wanted, matrix_of(out));
  return out;
}

at::Tensor PackedWeight::padded(const at::Tensor& x) const {
  return is_padded() ? at::constant_pad_nd(x, {used_inputs_.begin, inputs_ - used_inputs_.end}) : x;
}

int64_t PackedWeight::rows_at_once() const {
  if (!quantized_) return std::max<int64_t>(1, outputs_);
  return ceil_div(accelerator::gpu_kernels() == nullptr ? kDequantizedElements : kDequantizedGpuElements,
                  inputs_);
}

void PackedWeight::multiply_into(const at::Tensor& out, const at::Tensor& x, layout::Range outputs,
                                 const Product& product) const {
  if (packed_) {
    const kernels::PackedView rows{&*packed_, outputs.size(), inputs_, outputs.begin};
    return matmul_into(out, x, rows.transposed(), product);
  }
  for (int64_t done = 0; done < outputs.size(); done += rows_at_once()) {
    const int64_t count = std::min(rows_at_once(), outputs.size() - done);
    const at::Tensor place = out.narrow(1, done, count), block = place.contiguous();
    matmul_into(block, x, part(outputs.begin + done, count).plain().t(), product);
    if (!place.is_contiguous()) place.copy_(block);
  }
}

void PackedWeight::multiply_transposed_into(const at::Tensor& out, const at::Tensor& x, layout::Range outputs,
                                            const Product& product) const {
  if (packed_) {
    return matmul_into(out, x, kernels::PackedView{&*packed_, outputs.size(), inputs_, outputs.begin},
                       product);
  }
  if (outputs.empty() && !product.accumulate) out.zero_();
  // Several blocks are summed in fp32, so that the result is rounded only once.
  const at::Tensor sums = outputs.size() > rows_at_once() ? out.to(at::kFloat) : out;
  Product own = product;
  for (int64_t done = 0; done < outputs.size(); done += rows_at_once(), own.accumulate = true) {
    const int64_t count = std::min(rows_at_once(), outputs.size() - done);
    matmul_into(sums, x.narrow(1, done, count), part(outputs.begin + done, count).plain(), own);
  }
  if (!sums.is_same(out)) out.copy_(sums);
}

void PackedWeight::forward_into(const at::Tensor& out, const at::Tensor& x, layout::Range outputs,
                                const at::Tensor& bias, bool as_generation) const {
  const bool is_fp32 = x.scalar_type() == at::kFloat;
  // Only AMX multiplies bf16 faster than the CPU's kernels multiply int8.
  const bool prefers_int8 = packed_ && packed_->quant_config && !is_fp32 &&
                            (x.scalar_type() == at::kHalf || accelerator::pair_multiplier() == nullptr);
  if (!prefers_int8 && !(as_generation && packed_)) {
    // Starting from the bias rounds a 16-bit result only once. In fp32 it comes last, as in generation.
    const bool bias_is_first = bias.defined() && !is_fp32;
    if (bias_is_first) out.copy_(bias);
    multiply_into(out, x, outputs, {.accumulate = bias_is_first});
    if (bias.defined() && is_fp32) out.add_(bias);
    return;
  }
  ensure(x.size(1) == inputs_ && (is_fp32 || prefers_int8), "a weight with ", inputs_, " inputs cannot take ",
         x.scalar_type(), " ", x.sizes());
  // The kernel starts at a panel, so it may compute a few outputs too many.
  const int64_t skipped = outputs.begin % packed_->panel_width;
  const kernels::PackedMatrix rows = packed_->part(outputs.begin - skipped, skipped + outputs.size());
  const at::Tensor inputs = with_contiguous_rows(x);
  const at::Tensor biases = bias.defined() ? at::constant_pad_nd(bias.to(at::kFloat), {skipped, 0}) : bias;
  const at::Tensor sums = skipped == 0 ? out : out.new_empty({x.size(0), rows.outputs});
  kernels::linear(matrix_of(inputs), rows, bias.defined() ? biases.const_data_ptr<float>() : nullptr,
                  matrix_of(sums));
  if (skipped > 0) out.copy_(sums.narrow(1, skipped, outputs.size()));
}

at::Tensor PackedWeight::plain() const {
  ensure(!packed_, "a packed weight has no plain form");
  return quantized_ ? quantized_->dequantized() : storage_;
}

at::Tensor linear(const at::Tensor& x, const PackedWeight& weight, const at::Tensor& bias) {
  const at::Tensor rows = with_contiguous_rows(weight.padded(x));
  check_input(rows, weight);
  ensure(!bias.defined() || bias.numel() == weight.outputs(), "the bias does not match the weight's outputs");
  if (!weight.packed()) {
    const at::Tensor product =
        weight.quantized() ? weight.quantized()->multiply(rows) : ops::matmul(rows, weight.plain().t());
    return bias.defined() ? product.add_(bias) : product;
  }
  const at::Tensor biases = bias.defined() ? bias.contiguous() : bias;
  at::Tensor out = at::empty({x.size(0), weight.outputs()}, x.options());
  kernels::linear(matrix_of(rows), *weight.packed(),
                  bias.defined() ? biases.const_data_ptr<float>() : nullptr, matrix_of(out));
  return out;
}

at::Tensor differentiable_linear(const at::Tensor& x, const PackedWeight& weight, layout::Range outputs,
                                 Parameter* bias, const ForwardOptions& options) {
  Tensors inputs = {weight.padded(x)};
  const at::Tensor out = at::empty({x.size(0), outputs.size()}, x.options());
  if (bias != nullptr) inputs.push_back(bias->value());
  if (options.needs_values) {
    weight.forward_into(out, inputs[0].detach(), outputs,
                        bias == nullptr ? at::Tensor() : bias->value().detach(), options.as_generation);
  } else {
    out.zero_();
  }

  const bool x_needs_gradient = x.requires_grad();
  return attach_backward(out, inputs, [=](const at::Tensor& gradient) -> Tensors {
    if (bias != nullptr && bias->trainable()) bias->gradient_sink().add_(gradient.sum(0, false, at::kFloat));
    if (!x_needs_gradient) return {};
    const at::Tensor x_gradient = gradient.new_empty({gradient.size(0), weight.inputs()});
    weight.multiply_transposed_into(x_gradient, gradient, outputs, {.may_round = true});
    return {x_gradient};
  });
}

at::Tensor gated_linear(const at::Tensor& x, const PackedWeight& gate_up, Activation activation) {
  check_input(x, gate_up);
  ensure(gate_up.outputs() % 2 == 0, "a gate and an up matrix cannot have ", gate_up.outputs(),
         " rows together");
  const int64_t width = gate_up.outputs() / 2;
  if (!gate_up.packed()) {
    const at::Tensor both = linear(x, gate_up);
    return gated_activation(both.narrow(1, 0, width), both.narrow(1, width, width), activation);
  }
  const at::Tensor rows = with_contiguous_rows(x);
  at::Tensor out = at::empty({x.size(0), width}, x.options());
  kernels::gated_linear(matrix_of(rows), *gate_up.packed(), activation, matrix_of(out));
  return out;
}

}  // namespace shoal::ops
