#pragma once

#include <optional>

#include "shoal/backend/ops/parameter.h"

namespace shoal::ops {

// Looks up the table's row for each id. As in PyTorch, the padding id's row gets no gradient from the lookup.
at::Tensor embedding(const at::Tensor& ids, Parameter& table, std::optional<int64_t> padding_id);

}  // namespace shoal::ops
