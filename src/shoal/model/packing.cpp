#include "shoal/model/packing.h"

namespace shoal::model {
namespace {

int64_t height(const layout::TensorSpec& spec) { return spec.shape[spec.shape.size() - 2]; }
int64_t outputs(const layout::TensorSpec& spec) { return spec.transposed ? spec.shape.back() : height(spec); }
int64_t inputs(const layout::TensorSpec& spec) { return spec.transposed ? height(spec) : spec.shape.back(); }

}  // namespace

ops::PackedWeight Packing::pack(const std::vector<const layout::TensorSpec*>& matrices, int64_t slab) const {
  int64_t total = 0;
  for (const layout::TensorSpec* spec : matrices) total += outputs(*spec);
  ops::PackedWeight packed(total, inputs(*matrices.front()), dtype);
  int64_t first = 0;
  for (const layout::TensorSpec* spec : matrices) {
    const layout::Range rows{slab * height(*spec), (slab + 1) * height(*spec)};
    if (spec->transposed) {
      packed.set_rows(first, read_rows(*spec, rows).t());
    } else {
      for (const layout::Range chunk : row_chunks(*spec, rows)) {
        packed.set_rows(first + chunk.begin - rows.begin, read_rows(*spec, chunk));
      }
    }
    first += outputs(*spec);
  }
  return packed;
}

}  // namespace shoal::model
