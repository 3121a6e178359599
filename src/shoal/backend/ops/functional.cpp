#include "shoal/backend/ops/functional.h"

#include "shoal/backend/ops/autograd.h"
#include "shoal/backend/ops/matmul.h"
#include "shoal/backend/ops/raw.h"

namespace shoal::ops {
namespace {

// The rows of a repeated id must be added in a fixed order. index_add_ is deterministic only on the CPU, and
// index_put_ only on a GPU.
void add_rows(const at::Tensor& table, const at::Tensor& ids, const at::Tensor& rows) {
  if (table.is_cpu()) {
    table.index_add_(0, ids, rows);
  } else {
    table.index_put_(c10::List<std::optional<at::Tensor>>({ids}), rows, /*accumulate=*/true);
  }
}

// The 1 is added in fp32, as in transformers. In 16 bits it would round away most of a small weight.
at::Tensor norm_factors(const at::Tensor& weight, bool zero_centered) {
  return zero_centered ? weight.to(at::kFloat) + 1 : weight;
}

at::Tensor plain_norm(const at::Tensor& x, Parameter& weight, float epsilon, bool zero_centered) {
  const at::Tensor wide = x.to(at::kFloat);
  const at::Tensor normed = wide * at::rsqrt(wide.square().mean(-1, true) + epsilon);
  return (normed * norm_factors(weight.tracked_fp32(), zero_centered)).to(x.scalar_type());
}

at::Tensor tuned_norm(const at::Tensor& x, Parameter& weight, float epsilon, bool zero_centered) {
  const auto forward = [=, &weight] {
    const at::Tensor factors = norm_factors(weight.value(), zero_centered);
    at::Tensor out = at::empty_like(x);
    accelerator::kernels_for(x)->rms_norm(matrix_of(x), array_of(factors), epsilon, matrix_of(out));
    return out;
  };
  const auto backward = [=, &weight](const at::Tensor& gradient) -> Tensors {
    const at::Tensor factors = norm_factors(weight.value(), zero_centered);
    const at::Tensor x_gradient = at::empty_like(x);
    accelerator::kernels_for(x)->rms_norm_backward(
        matrix_of(x), array_of(factors), epsilon, matrix_of(gradient), matrix_of(x_gradient),
        weight.trainable() ? weight.gradient_sink().data_ptr<float>() : nullptr);
    return {x_gradient};
  };
  return attach_backward(forward(), {x, weight.value()}, backward, forward);
}

at::Tensor plain_rotate(const at::Tensor& x, const Rotation& rotation) {
  const int64_t pairs = rotation.cos.size(1);
  const Tensors parts = x.to(at::kFloat)
                            .unflatten(1, {-1, rotation.head_dim})
                            .split_with_sizes({pairs, pairs, rotation.head_dim - 2 * pairs}, 2);
  const at::Tensor cos = rotation.cos.unsqueeze(1);
  const at::Tensor sin = rotation.sin.unsqueeze(1);
  const at::Tensor rotated =
      at::cat({parts[0] * cos - parts[1] * sin, parts[1] * cos + parts[0] * sin, parts[2]}, 2);
  return rotated.flatten(1).to(x.scalar_type());
}

at::Tensor tuned_rotate(const at::Tensor& x, const Rotation& rotation, bool reverse) {
  at::Tensor out = at::empty(x.sizes(), x.options());
  accelerator::kernels_for(x)->rotate(matrix_of(x), matrix_of(rotation.cos), matrix_of(rotation.sin),
                                      rotation.head_dim, reverse, matrix_of(out));
  return out;
}

}  // namespace

at::Tensor linear(const at::Tensor& x, Parameter& weight, Parameter* bias) {
  // [outputs, inputs]. The view is made at each use, because ZeRO may release and regather the weight.
  const auto matrix = [&weight] {
    return weight.spec().transposed ? weight.value().detach().t() : weight.value().detach();
  };
  Tensors inputs = {x, weight.value()};
  const at::Tensor out = at::empty({x.size(0), matrix().size(0)}, x.options());
  if (bias != nullptr) {
    inputs.push_back(bias->value());
    out.copy_(bias->value().detach());
  }
  matmul_into(out, x, matrix().t(), {.accumulate = bias != nullptr});

  const Recipe kept_x = weight.trainable() ? keep_for_backward(x) : nullptr;
  const bool x_needs_gradient = x.requires_grad();
  return attach_backward(out, inputs, [=, &weight](const at::Tensor& gradient) -> Tensors {
    if (weight.trainable() && weight.spec().transposed) {
      matmul_into(weight.gradient_sink(), kept_x().t(), gradient, {.accumulate = true});
    } else if (weight.trainable()) {
      matmul_into(weight.gradient_sink(), gradient.t(), kept_x(), {.accumulate = true});
    }
    if (bias != nullptr && bias->trainable()) bias->gradient_sink().add_(gradient.sum(0, false, at::kFloat));
    return {x_needs_gradient ? ops::matmul(gradient, matrix()) : at::Tensor()};
  });
}

at::Tensor embedding(const at::Tensor& ids, Parameter& table, std::optional<int64_t> padding_id) {
  const at::Tensor rows = table.value().detach().index_select(0, ids);
  return attach_backward(rows, {table.value()}, [=, &table](const at::Tensor& gradient) {
    const at::Tensor is_padding = (ids == padding_id.value_or(-1)).unsqueeze(1);
    add_rows(table.gradient_sink(), ids, gradient.to(at::kFloat).masked_fill(is_padding, 0));
    return Tensors();
  });
}

at::Tensor rms_norm(const at::Tensor& x, Parameter& weight, float epsilon, bool zero_centered) {
  const at::Tensor rows = x.contiguous().view({-1, weight.spec().elements()});
  const at::Tensor out = (accelerator::kernels_for(x) != nullptr ? tuned_norm : plain_norm)(
      rows, weight, epsilon, zero_centered);
  // keep_for_backward cannot see through a view, so there is none unless the shape needs it.
  return out.sizes() == x.sizes() ? out : out.view_as(x);
}

at::Tensor rotate(const at::Tensor& x, const Rotation& rotation) {
  if (accelerator::kernels_for(x) == nullptr) return plain_rotate(x, rotation);
  return attach_backward(
      tuned_rotate(with_contiguous_rows(x), rotation, false), {x},
      [rotation](const at::Tensor& gradient) { return Tensors{tuned_rotate(gradient, rotation, true)}; });
}

}  // namespace shoal::ops
