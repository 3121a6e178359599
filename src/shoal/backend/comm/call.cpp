#include "shoal/backend/comm/call.h"

#include "shoal/core/error.h"

namespace shoal::comm {
namespace {

std::string describe(const Signature& call) {
  const std::string values = concat(" of ", call.count, " ", call.type, " values");
  switch (call.operation) {
    case Operation::AllReduce:
      return concat("all-reduce (", call.reduction == Reduction::Sum ? "sum" : "max", ")", values);
    case Operation::AllGather:
      return concat("all-gather", values);
    case Operation::ReduceScatter:
      return concat("reduce-scatter", values);
    case Operation::AllToAll:
      return concat("all-to-all of ", call.type, " values");
    case Operation::Broadcast:
      return concat("broadcast from rank ", call.root, values);
    case Operation::Await:
      return concat("wait on rank ", call.root);
    case Operation::Split:
      return "split";
    case Operation::Barrier:
      break;
  }
  return "barrier";
}

}  // namespace

Label label_of(const Call& call) {
  Label label{call.signature, std::hash<std::string_view>()(call.what)};
  call.what.copy(label.what.data(), label.what.size() - 1);
  return label;
}

std::string describe(const Call& call) {
  return concat(describe(call.signature), " for \"", call.what, "\"");
}

}  // namespace shoal::comm
