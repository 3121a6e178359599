#include "shoal/backend/comm/transport.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "shoal/backend/comm/communicator.h"
#include "shoal/core/error.h"
#include "shoal/core/strings.h"

namespace shoal::comm {
namespace {

template <typename... Parts>
void check(bool condition, const Call& call, const Parts&... problem) {
  if (!condition) fail(describe(call), ": ", problem...);
}

Call call_on(const at::Tensor& whole, Signature signature, std::string_view what) {
  ensure(whole.defined(), "the tensor for \"", what, "\" is undefined");
  signature.type = whole.scalar_type();
  signature.count = whole.numel();
  return {signature, what};
}

std::byte* memory_of(const at::Tensor& tensor, const Call& call) {
  check(tensor.defined() && tensor.is_cpu() && tensor.is_contiguous(), call,
        "tensors must be contiguous and on the CPU");
  check(tensor.scalar_type() == call.signature.type, call, "the other tensor is ", tensor.scalar_type());
  // A tensor whose storage was resized to zero, as ZeRO-3 does, still has its shape.
  const size_t end = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  check(tensor.numel() == 0 || end <= tensor.storage().nbytes(), call, "a tensor's memory was released");
  return static_cast<std::byte*>(tensor.data_ptr());
}

bool overlap(const at::Tensor& one, const at::Tensor& other) {
  const auto begin = [](const at::Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.data_ptr()); };
  return std::max(begin(one), begin(other)) <
         std::min(begin(one) + one.nbytes(), begin(other) + other.nbytes());
}

void check_reducible(const Call& call) {
  check(reducer_for(call.signature.type, call.signature.reduction) != nullptr, call,
        "only fp32, fp64, bf16, fp16 and int64 can be reduced");
}

class HostCommunicator final : public Communicator {
 public:
  explicit HostCommunicator(std::unique_ptr<Transport> transport) : transport_(std::move(transport)) {}

  int rank() const override { return transport_->rank(); }
  int size() const override { return transport_->size(); }

  void all_reduce(const at::Tensor& values, Reduction reduction, std::string_view what) override {
    const Call call = call_on(values, {.operation = Operation::AllReduce, .reduction = reduction}, what);
    check_reducible(call);
    transport_->all_reduce(call, memory_of(values, call));
  }

  void all_gather(const at::Tensor& whole, const at::Tensor& part, std::string_view what) override {
    const Call call = call_on(whole, {.operation = Operation::AllGather}, what);
    transport_->all_gather(call, memory_of(whole, call), memory_of_part(part, whole, call));
  }

  void reduce_scatter(const at::Tensor& part, const at::Tensor& whole, std::string_view what) override {
    const Call call = call_on(whole, {.operation = Operation::ReduceScatter}, what);
    check_reducible(call);
    transport_->reduce_scatter(call, memory_of_part(part, whole, call), memory_of(whole, call));
  }

  void all_to_all(const at::Tensor& received, std::span<const int64_t> receive_counts, const at::Tensor& sent,
                  std::span<const int64_t> send_counts, std::string_view what) override {
    Call call = call_on(sent, {.operation = Operation::AllToAll}, what);
    call.signature.count = 0;  // It differs between ranks.
    std::byte* to = memory_of_splits(received, receive_counts, call);
    const std::byte* from = memory_of_splits(sent, send_counts, call);
    check(!overlap(received, sent), call, "the tensors overlap");
    check(send_counts[rank()] == receive_counts[rank()], call, "rank ", rank(), " sends itself ",
          send_counts[rank()], " but expects ", receive_counts[rank()]);
    transport_->all_to_all(call, to, receive_counts, from, send_counts);
  }

  void broadcast(const at::Tensor& values, int root, std::string_view what) override {
    const Call call = call_on(values, {.operation = Operation::Broadcast, .root = root}, what);
    check_root(call);
    transport_->broadcast(call, memory_of(values, call));
  }

  void barrier(std::string_view what) override { transport_->barrier({.what = what}); }

  void await(int root, std::string_view what) override {
    const Call call{{.operation = Operation::Await, .root = root}, what};
    check_root(call);
    transport_->barrier(call);
  }

  std::shared_ptr<Communicator> split(int color, std::string_view what) override {
    return std::make_shared<HostCommunicator>(
        transport_->split({{.operation = Operation::Split}, what}, color));
  }

 private:
  void check_root(const Call& call) const {
    check(call.signature.root >= 0 && call.signature.root < size(), call, "the last rank is ", size() - 1);
  }

  std::byte* memory_of_part(const at::Tensor& part, const at::Tensor& whole, const Call& call) const {
    std::byte* memory = memory_of(part, call);
    check(part.numel() * size() == whole.numel(), call, "that is not ", size(), " parts of ", part.numel());
    const bool is_own_slice = memory == memory_of(whole, call) + rank() * part.nbytes();
    check(is_own_slice || !overlap(part, whole), call, "the part overlaps the whole, but is not slice ",
          rank());
    return memory;
  }

  std::byte* memory_of_splits(const at::Tensor& tensor, std::span<const int64_t> counts,
                              const Call& call) const {
    std::byte* memory = memory_of(tensor, call);
    if (std::ssize(counts) != size() || *std::min_element(counts.begin(), counts.end()) < 0 ||
        std::accumulate(counts.begin(), counts.end(), int64_t{0}) != tensor.numel()) {
      fail(describe(call), ": the counts [", join(counts), "] do not split ", tensor.numel(),
           " values among ", size(), " ranks");
    }
    return memory;
  }

  std::unique_ptr<Transport> transport_;
};

class SingleRank final : public Transport {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }

  void all_reduce(const Call&, std::byte*) override {}

  void all_gather(const Call& call, std::byte* whole, const std::byte* part) override {
    copy_bytes(whole, part, call.bytes());
  }

  void reduce_scatter(const Call& call, std::byte* part, const std::byte* whole) override {
    copy_bytes(part, whole, call.bytes());
  }

  void all_to_all(const Call& call, std::byte* received, std::span<const int64_t>, const std::byte* sent,
                  std::span<const int64_t> send_counts) override {
    copy_bytes(received, sent, send_counts[0] * call.element_bytes());
  }

  void broadcast(const Call&, std::byte*) override {}
  void barrier(const Call&) override {}
  std::unique_ptr<Transport> split(const Call&, int) override { return std::make_unique<SingleRank>(); }
};

}  // namespace

std::shared_ptr<Communicator> communicator_over(std::unique_ptr<Transport> transport) {
  return staged_on(at::kCPU, std::make_shared<HostCommunicator>(std::move(transport)));
}

void copy_bytes(std::byte* to, const std::byte* from, int64_t bytes) {
  if (bytes > 0 && to != from) std::memcpy(to, from, bytes);
}

std::shared_ptr<Communicator> single_rank() { return communicator_over(std::make_unique<SingleRank>()); }

}  // namespace shoal::comm
