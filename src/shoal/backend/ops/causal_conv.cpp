#include "shoal/backend/ops/causal_conv.h"

#include <numeric>

#include "shoal/backend/kernels/cpu/causal_conv.h"
#include "shoal/backend/ops/autograd.h"
#include "shoal/backend/ops/raw.h"

namespace shoal::ops {
namespace {

struct Convolved {
  at::Tensor out, history;
};

// `history` is [sequences, taps - 1, channels]. Each sequence is placed after its history, so that all of
// them are convolved at once.
Convolved plain_conv(const at::Tensor& x, const at::Tensor& weight,
                     std::span<const kernels::SequenceState> sequences, const at::Tensor& history) {
  const int64_t kept = weight.size(1) - 1;
  std::vector<int64_t> sources, windows, last_rows;
  for (int64_t i = 0; i < std::ssize(sequences); ++i) {
    for (int64_t row = 0; row < kept; ++row) sources.push_back(x.size(0) + i * kept + row);
    for (int64_t token = sequences[i].begin; token < sequences[i].end; ++token) {
      windows.push_back(std::ssize(sources) - kept);
      sources.push_back(token);
    }
    for (int64_t row = 0; row < kept; ++row) last_rows.push_back(std::ssize(sources) - kept + row);
  }
  const auto pick = [](const at::Tensor& rows, const std::vector<int64_t>& indices) {
    return rows.index_select(0, accelerator::upload(indices));
  };
  const at::Tensor rows = pick(at::cat({x.to(at::kFloat), history.flatten(0, 1)}), sources);
  const int64_t count = rows.size(0) - kept;
  at::Tensor sums = rows.narrow(0, 0, count) * weight.select(1, 0);
  for (int64_t tap = 1; tap <= kept; ++tap)
    sums = sums.addcmul(rows.narrow(0, tap, count), weight.select(1, tap));
  return {at::silu(pick(sums, windows)).to(x.scalar_type()), pick(rows, last_rows).view(history.sizes())};
}

kernels::CausalConv conv_of(const at::Tensor& x, const at::Tensor& weight) {
  return {matrix_of(x), static_cast<const float*>(array_of(weight).data), weight.size(1)};
}

at::Tensor tuned_conv(const at::Tensor& x, const at::Tensor& weight,
                      std::span<const kernels::SequenceState> sequences) {
  at::Tensor out = at::empty(x.sizes(), x.options());
  kernels::causal_conv(conv_of(x, weight), sequences, matrix_of(out));
  return out;
}

}  // namespace

at::Tensor causal_conv(const at::Tensor& x, const at::Tensor& weight, const std::vector<int64_t>& offsets) {
  const std::vector<kernels::SequenceState> sequences = sequences_between(offsets);
  if (!accelerator::has_cpu_kernels(x)) {
    // Autograd would keep several fp32 copies of x until backward.
    const auto block = [sequences](const NamedTensors& in) -> NamedTensors {
      const at::Tensor& taps = in.at("weight");
      const at::Tensor zeros = taps.new_zeros({std::ssize(sequences), taps.size(1) - 1, taps.size(0)});
      return {{"out", plain_conv(in.at("x"), taps, sequences, zeros).out}};
    };
    return recompute_in_backward(block, {{"x", x}, {"weight", weight}}, /*trains=*/false).at("out");
  }
  const at::Tensor rows = with_contiguous_rows(x);
  return attach_backward(tuned_conv(rows, weight, sequences), {x, weight}, [=](const at::Tensor& gradient) {
    Tensors results = {at::empty_like(gradient), at::empty_like(weight)};
    kernels::causal_conv_backward(conv_of(rows, weight), sequences, matrix_of(gradient),
                                  matrix_of(results[0]), results[1].data_ptr<float>());
    return results;
  });
}

at::Tensor causal_conv(const at::Tensor& x, const at::Tensor& weight, const RecurrentStates& states) {
  const std::vector<kernels::SequenceState> sequences = states.sequences();
  if (accelerator::has_cpu_kernels(x)) return tuned_conv(with_contiguous_rows(x), weight, sequences);
  std::vector<int64_t> all(sequences.size());
  std::iota(all.begin(), all.end(), 0);
  const at::Tensor history = states.read(all).unflatten(1, {weight.size(1) - 1, x.size(1)});
  const Convolved result = plain_conv(x, weight, sequences, history);
  states.write(all, result.history.flatten(1));
  return result.out;
}

}  // namespace shoal::ops
