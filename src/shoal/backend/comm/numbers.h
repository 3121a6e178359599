#pragma once

#include <ATen/ops/from_blob.h>

#include <span>
#include <vector>

#include "shoal/backend/comm/communicator.h"

namespace shoal::comm {

// All-reduces doubles or int64s that are in host memory.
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

// Broadcasts the root's vector, resizing the other ranks' to match.
template <typename Number>
void broadcast_numbers(Communicator& group, std::vector<Number>& numbers, int root, std::string_view what) {
  int64_t count = std::ssize(numbers);
  group.broadcast(at::from_blob(&count, {1}, at::kLong), root, what);
  numbers.resize(count);
  group.broadcast(at::from_blob(numbers.data(), {count}, c10::CppTypeToScalarType<Number>::value), root,
                  what);
}

}  // namespace shoal::comm
