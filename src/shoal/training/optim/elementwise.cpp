#include "shoal/training/optim/elementwise.h"

#include "shoal/backend/ops/raw.h"

namespace shoal::optim {
namespace {

at::Tensor root(const at::Tensor& values) { return values.sqrt(); }

#define SHOAL_WANTS_ARITHMETIC
#include "shoal/backend/kernels/common/formulas.h"

template <typename Kind>
void apply_plain(const Kind& formula, float gradient_scale, const Chunk& chunk) {
  at::Tensor weight = chunk.before.master;
  at::Tensor gradient = chunk.gradient * gradient_scale;
  std::vector<at::Tensor> state = chunk.before.state;
  evaluate(formula, weight, gradient, state.data());
  for (int i = 0; i < Kind::kStates; ++i) chunk.after.state[i].copy_(state[i]);
  if constexpr (Kind::kYieldsDirection) {
    chunk.gradient.copy_(gradient);
  } else {
    chunk.after.master.copy_(weight);
    if (chunk.rounded.defined()) chunk.rounded.copy_(weight);
  }
}

kernels::UpdateValues pointers_to(const Values& values) {
  kernels::UpdateValues pointers{.master = values.master.data_ptr<float>()};
  for (size_t i = 0; i < values.state.size(); ++i) pointers.state.at(i) = values.state[i].data_ptr<float>();
  return pointers;
}

}  // namespace

void apply_formula(const kernels::Formula& formula, float gradient_scale, const Chunk& chunk) {
  const kernels::KernelSet* tuned = accelerator::kernels_for(chunk.gradient);
  if (tuned == nullptr) {
    std::visit([&](const auto& kind) { apply_plain(kind, gradient_scale, chunk); }, formula);
    return;
  }
  tuned->update(formula, gradient_scale,
                {.count = chunk.gradient.numel(),
                 .gradient = chunk.gradient.data_ptr<float>(),
                 .before = pointers_to(chunk.before),
                 .after = pointers_to(chunk.after),
                 .rounded = chunk.rounded.defined() ? ops::array_of(chunk.rounded) : kernels::Array()});
}

void add_squares(const at::Tensor& values, const at::Tensor& sum) {
  if (const kernels::KernelSet* tuned = accelerator::kernels_for(values)) {
    tuned->add_squares(values.data_ptr<float>(), values.numel(), sum.data_ptr<double>());
  } else {
    sum.add_(values.square().sum(at::kDouble));
  }
}

}  // namespace shoal::optim
