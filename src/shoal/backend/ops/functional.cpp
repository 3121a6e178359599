#include "shoal/backend/ops/functional.h"

#include "shoal/backend/ops/autograd.h"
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

// In these three functions, a null weight scales by 1.
at::Tensor plain_norm(const at::Tensor& x, Parameter* weight, float epsilon, bool zero_centered) {
  const at::Tensor wide = x.to(at::kFloat);
  at::Tensor normed = wide * at::rsqrt(wide.square().mean(-1, true) + epsilon);
  if (weight != nullptr) normed = normed * norm_factors(weight->tracked_fp32(), zero_centered);
  return normed.to(x.scalar_type());
}

at::Tensor tuned_norm(const at::Tensor& x, Parameter* weight, float epsilon, bool zero_centered) {
  const auto get_factors = [=] {
    return weight == nullptr ? at::ones({x.size(1)}, x.options())
                             : norm_factors(weight->value(), zero_centered);
  };
  const auto forward = [=] {
    const at::Tensor factors = get_factors();
    at::Tensor out = at::empty_like(x);
    accelerator::kernels_for(x)->rms_norm(matrix_of(x), array_of(factors), epsilon, matrix_of(out));
    return out;
  };
  const auto backward = [=](const at::Tensor& gradient) -> Tensors {
    const at::Tensor factors = get_factors();
    const at::Tensor x_gradient = at::empty_like(x);
    accelerator::kernels_for(x)->rms_norm_backward(
        matrix_of(x), array_of(factors), epsilon, matrix_of(gradient), matrix_of(x_gradient),
        weight != nullptr && weight->trainable() ? weight->gradient_sink().data_ptr<float>() : nullptr);
    return {x_gradient};
  };
  return attach_backward(forward(), weight == nullptr ? Tensors{x} : Tensors{x, weight->value()}, backward,
                         forward);
}

at::Tensor norm_runs(const at::Tensor& x, int64_t width, Parameter* weight, float epsilon,
                     bool zero_centered) {
  const at::Tensor rows =
      x.dim() == 2 && x.size(1) == width ? x.contiguous() : x.contiguous().view({-1, width});
  const at::Tensor out = (accelerator::kernels_for(x) != nullptr ? tuned_norm : plain_norm)(
      rows, weight, epsilon, zero_centered);
  // keep_for_backward cannot see through a view, so there is none unless the shape needs it.
  return out.sizes() == x.sizes() ? out : out.view_as(x);
}

at::Tensor plain_rotate(const at::Tensor& x, const Rotation& rotation) {
  const int64_t pairs = rotation.cos.size(1);
  const Tensors parts = x.to(at::kFloat)
                            .unflatten(1, {-1, rotation.head_dim})
                            .split_with_sizes({2 * pairs, rotation.head_dim - 2 * pairs}, 2);
  // The dimension along which a pair's two elements lie.
  const int64_t across = rotation.interleaved ? 3 : 2;
  const Tensors pair =
      (rotation.interleaved ? parts[0].unflatten(2, {pairs, 2}) : parts[0].unflatten(2, {2, pairs}))
          .unbind(across);
  const at::Tensor cos = rotation.cos.unsqueeze(1);
  const at::Tensor sin = rotation.sin.unsqueeze(1);
  const at::Tensor rotated =
      at::stack({pair[0] * cos - pair[1] * sin, pair[1] * cos + pair[0] * sin}, across);
  return at::cat({rotated.flatten(2), parts[1]}, 2).flatten(1).to(x.scalar_type());
}

at::Tensor tuned_rotate(const at::Tensor& x, const Rotation& rotation, bool reverse) {
  at::Tensor out = at::empty(x.sizes(), x.options());
  const kernels::RotaryArguments rotary{matrix_of(rotation.cos), matrix_of(rotation.sin), rotation.head_dim,
                                        rotation.interleaved, reverse};
  accelerator::kernels_for(x)->rotate(matrix_of(x), rotary, matrix_of(out));
  return out;
}

}  // namespace

at::Tensor linear(const at::Tensor& x, Parameter& weight, Parameter* bias, float scale,
                  const ForwardOptions& options) {
  // [outputs, inputs]. The view is made at each use, because ZeRO may release and regather the weight.
  const auto matrix = [&weight] {
    return weight.spec().transposed ? weight.value().detach().t() : weight.value().detach();
  };
  Tensors inputs = {x, weight.value()};
  const at::Tensor out = at::empty({x.size(0), matrix().size(0)}, x.options());
  if (bias != nullptr) inputs.push_back(bias->value());
  if (!options.needs_values) {
    out.zero_();
  } else if (x.is_cpu() && x.scalar_type() == at::kFloat) {
    // This is generation's order, which scales the weight first and adds the bias last.
    matmul_into(out, x, (scale == 1 ? matrix() : matrix().to(at::kFloat) * scale).t(),
                {.may_round = options.rounds_input});
    if (bias != nullptr) out.add_(bias->value().detach());
  } else {
    // Starting from the bias rounds a 16-bit result only once.
    if (bias != nullptr) out.copy_(bias->value().detach());
    matmul_into(out, x, matrix().t(), {.accumulate = bias != nullptr, .scale = scale});
  }

  const Recipe kept_x = weight.trainable() ? keep_for_backward(x) : nullptr;
  const bool x_needs_gradient = x.requires_grad();
  return attach_backward(out, inputs, [=, &weight](const at::Tensor& gradient) -> Tensors {
    if (weight.trainable()) {
      const at::Tensor input = narrowed_for(weight.value(), kept_x());
      const bool transposed = weight.spec().transposed;
      matmul_into(weight.gradient_sink(), (transposed ? input : gradient).t(), transposed ? gradient : input,
                  {.accumulate = true, .scale = scale, .may_round = true});
    }
    if (bias != nullptr && bias->trainable()) bias->gradient_sink().add_(gradient.sum(0, false, at::kFloat));
    return {x_needs_gradient ? ops::matmul(gradient, matrix(), {.scale = scale, .may_round = true})
                             : at::Tensor()};
  });
}

at::Tensor linear(const at::Tensor& x, const at::Tensor& weight) {
  return attach_backward(ops::matmul(x, weight.t()), {x, weight}, [=](const at::Tensor& gradient) -> Tensors {
    return {ops::matmul(gradient, weight), ops::matmul(gradient.t(), x)};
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
  return norm_runs(x, weight.spec().elements(), &weight, epsilon, zero_centered);
}

at::Tensor rms_norm(const at::Tensor& x, int64_t width, float epsilon) {
  return norm_runs(x, width, nullptr, epsilon, /*zero_centered=*/false);
}

at::Tensor layer_norm(const at::Tensor& x, Parameter& weight, Parameter* bias, float epsilon) {
  const int64_t width = weight.spec().elements();
  const at::Tensor runs = x.to(at::kFloat).reshape({-1, width});
  return at::layer_norm(runs, {width}, weight.tracked_fp32(),
                        bias == nullptr ? at::Tensor() : bias->tracked_fp32(), epsilon)
      .view(x.sizes())
      .to(x.scalar_type());
}

at::Tensor rotate(const at::Tensor& x, const Rotation& rotation) {
  if (accelerator::kernels_for(x) == nullptr) return plain_rotate(x, rotation);
  return attach_backward(
      tuned_rotate(with_contiguous_rows(x), rotation, false), {x},
      [rotation](const at::Tensor& gradient) { return Tensors{tuned_rotate(gradient, rotation, true)}; });
}

}  // namespace shoal::ops
