#include "shoal/backend/ops/batched_weight.h"

#include "shoal/backend/kernels/cpu/packed_products.h"
#include "shoal/backend/ops/raw.h"
#include "shoal/core/parallel.h"

namespace shoal::ops {

BatchedWeight::BatchedWeight(int64_t heads, int64_t outputs, int64_t inputs, const WeightFormat& format)
    : heads_(heads),
      outputs_(outputs),
      padded_outputs_(round_up(outputs, kernels::panel_width())),
      rows_(heads * padded_outputs_, inputs, format) {}

void BatchedWeight::set_head(int64_t head, const at::Tensor& values) {
  ensure(values.size(0) == outputs_, "a head with ", outputs_, " outputs cannot take ", values.sizes());
  rows_.set_rows(head * padded_outputs_, at::constant_pad_nd(values, {0, 0, 0, padded_outputs_ - outputs_}));
}

at::Tensor BatchedWeight::multiply(const at::Tensor& x) const {
  ensure(x.dim() == 3 && x.size(1) == heads_ && x.size(2) == rows_.inputs() && x.stride(2) == 1 &&
             x.scalar_type() == at::kFloat,
         heads_, " heads with ", rows_.inputs(), " inputs cannot take ", x.scalar_type(), " ", x.sizes());
  if (!rows_.packed()) {
    const at::Tensor matrices = rows_.plain().unflatten(0, {heads_, padded_outputs_}).narrow(1, 0, outputs_);
    return at::bmm(x.transpose(0, 1), matrices.to(at::kFloat).mT()).transpose(0, 1).contiguous();
  }
  const int64_t tokens = x.size(0);
  at::Tensor out = at::empty({tokens, heads_, outputs_}, x.options());
  const kernels::Array from{x.data_ptr()}, to = array_of(out);
  parallel_for(heads_, [&](int64_t head) {
    const kernels::PackedMatrix matrix = rows_.packed()->part(head * padded_outputs_, outputs_);
    kernels::linear({from + head * x.stride(1), tokens, matrix.inputs, x.stride(0)}, matrix, /*bias=*/nullptr,
                    {to + head * outputs_, tokens, outputs_, heads_ * outputs_});
  });
  return out;
}

}  // namespace shoal::ops
