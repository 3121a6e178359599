#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "shoal/backend/comm/communicator.h"

namespace shoal::comm {

enum class Operation : uint8_t {
  AllReduce,
  AllGather,
  ReduceScatter,
  AllToAll,
  Broadcast,
  Barrier,
  Await,
  Split
};

// The arguments of a collective on which all ranks must agree. It is plain data, so that it can be sent.
struct Signature {
  Operation operation = Operation::Barrier;
  c10::ScalarType type = c10::kByte;
  Reduction reduction = Reduction::Sum;
  int root = 0;
  int64_t count = 0;  // The number of elements in the full tensor.

  bool operator==(const Signature&) const = default;
};

// One call of a collective. `what` is the caller's purpose, which errors quote.
struct Call {
  Signature signature;
  std::string_view what;

  int64_t element_bytes() const { return static_cast<int64_t>(c10::elementSize(signature.type)); }
  int64_t bytes() const { return signature.count * element_bytes(); }
};

// A copy of a Call that goes with every message, so that ranks can detect mismatched calls. It is plain data,
// and all zeros is a valid value.
struct Label {
  Signature signature;
  size_t what_hash = 0;
  std::array<char, 160> what{};  // Truncated if necessary.

  Call call() const { return {signature, what.data()}; }
};

Label label_of(const Call& call);

// Returns text such as: all-reduce (sum) of 3 Float values for "the loss".
std::string describe(const Call& call);

}  // namespace shoal::comm
