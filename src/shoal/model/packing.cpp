#include "shoal/model/packing.h"

namespace shoal::model {
namespace {

int64_t height(const layout::TensorSpec& spec) { return spec.shape[spec.shape.size() - 2]; }
int64_t outputs(const layout::TensorSpec& spec) { return spec.transposed ? spec.shape.back() : height(spec); }
int64_t inputs(const layout::TensorSpec& spec) { return spec.transposed ? height(spec) : spec.shape.back(); }

}  // namespace

ops::PackedWeight Packing::pack(const std::vector<const layout::TensorSpec*>& matrices) const {
  int64_t total = 0;
  for (const layout::TensorSpec* spec : matrices) total += outputs(*spec);
  ops::PackedWeight packed(total, inputs(*matrices.front()), dtype);
  int64_t first = 0;
  for (const layout::TensorSpec* spec : matrices) first = fill(packed, first, *spec);
  return packed;
}

int64_t Packing::fill(ops::PackedWeight& packed, int64_t first, const layout::TensorSpec& spec,
                      int64_t slab) const {
  const layout::Range rows{slab * height(spec), (slab + 1) * height(spec)};
  if (spec.transposed) {
    packed.set_rows(first, read_rows(spec, rows).t());
  } else {
    for (const layout::Range chunk : row_chunks(spec, rows)) {
      packed.set_rows(first + chunk.begin - rows.begin, read_rows(spec, chunk));
    }
  }
  return first + outputs(spec);
}

}  // namespace shoal::model
