#include "shoal/backend/comm/transport.h"

namespace shoal::comm {
namespace {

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

std::shared_ptr<Communicator> single_rank() { return communicator_over(std::make_unique<SingleRank>()); }

}  // namespace shoal::comm
