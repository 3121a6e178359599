#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shoal/backend/comm/call.h"
#include "shoal/backend/comm/local/region.h"
#include "shoal/backend/comm/remote/links.h"
#include "shoal/backend/comm/transport.h"
#include "shoal/core/parallel.h"

namespace shoal::comm {

// Moves bytes among a group's ranks, through shared memory within a host and over MPI between hosts. It works
// in rounds. In each, a rank sends one message to all, one to each peer, or nothing, and then calls
// complete(). The messages that it received stay valid until its next send or complete().
class Exchange {
 public:
  static constexpr int64_t kMaxMessageBytes = Region::kBufferBytes;

  struct Member {
    int global_rank = 0;
    std::optional<int> local_rank;  // Its index in this host's Region, if it is on this host.
    int tag = 0;                    // The MPI tag on which it receives this group's messages.
  };

  // `network` is null in a job on one host.
  Exchange(int rank, std::vector<Member> members, std::unique_ptr<Region> region, Network* network,
           std::chrono::seconds stall_timeout);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(members_.size()); }

  bool spans_hosts() const { return links_ != nullptr; }

  // Returns the size limit of send_to(), which is a whole number of cache lines.
  int64_t max_bytes_per_peer() const {
    return kMaxMessageBytes / std::max(1, size() - 1) / kCacheLine * kCacheLine;
  }

  void send_to_all(const std::byte* bytes, int64_t length);
  void send_to(int peer, const std::byte* bytes, int64_t length);

  // Delivers the messages and waits for all peers. Throws if one is lost, stalls or is in a different call.
  void complete(const Call& call);

  const std::byte* message_to_all(int sender) const;
  const std::byte* message_to_me(int sender) const;

  // Runs one round that all-gathers a trivially copyable value.
  template <typename Value>
  std::vector<Value> gather(const Call& call, const Value& own) {
    send_to_all(reinterpret_cast<const std::byte*>(&own), sizeof(own));
    complete(call);
    std::vector<Value> values(size(), own);
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank_) std::memcpy(&values[peer], message_to_all(peer), sizeof(own));
    }
    return values;
  }

  std::unique_ptr<Exchange> split(const Call& call, int color);

  int global_rank(int peer) const { return members_[peer].global_rank; }

 private:
  int64_t outbox_offset(int sender, int receiver) const;
  void wait_for_peers(const Call& call);
  bool has_arrived(int peer) const;
  void check_alive(const Call& call) const;
  void check_none_is_late(const Call& call) const;
  void check_agreement() const;
  std::string describe_wait(const Call& call) const;

  int rank_;
  std::vector<Member> members_;
  std::unique_ptr<Region> region_;
  Network* network_;
  std::unique_ptr<Links> links_;  // Null if all members are on this host.
  std::chrono::seconds stall_timeout_;
};

// Implements collectives of any size as a series of rounds on `exchange`. The order of the arithmetic does
// not depend on where the ranks are, so several hosts give the same bits as one.
std::unique_ptr<Transport> collectives_over(std::unique_ptr<Exchange> exchange);

}  // namespace shoal::comm
