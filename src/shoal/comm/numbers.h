#pragma once

#include <ATen/ops/from_blob.h>

#include <span>

#include "shoal/comm/communicator.h"

namespace shoal::comm {

// An all-reduce of doubles or int64s that the host holds.
template <typename Number>
void all_reduce_numbers(Communicator& group, std::span<Number> numbers, Reduction reduction,
                        std::string_view what) {
  group.all_reduce(
      at::from_blob(numbers.data(), {std::ssize(numbers)}, c10::CppTypeToScalarType<Number>::value),
      reduction, what);
}

template <typename Number>
Number all_reduce_number(Communicator& group, Number number, Reduction reduction, std::string_view what) {
  all_reduce_numbers(group, std::span<Number>(&number, 1), reduction, what);
  return number;
}

}  // namespace shoal::comm
