#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "shoal/backend/comm/call.h"
#include "shoal/backend/comm/remote/network.h"

namespace shoal::comm {

// A group's ties to its members on other hosts, used in rounds. In each, every pair trades one message: a
// label, and then a parcel that may be empty. A receive has room for the longest, so that a peer in the wrong
// call is heard out and reported. An empty message says that its sender has left the group.
class Links {
 public:
  struct Address {
    int peer;  // In the group.
    int rank;  // In the job.
    int tag;
  };

  // The parcels that are put in one round come to at most `round_bytes`. `addresses` ascend by peer.
  Links(Network& network, std::span<const Address> addresses, int own_tag, int64_t round_bytes);
  Links(const Links&) = delete;
  Links& operator=(const Links&) = delete;
  ~Links();

  void send_to_all(const std::byte* bytes, int64_t length);
  void send_to(int peer, const std::byte* bytes, int64_t length);
  void post(const Label& label);

  // Advances the round's transfers, and says whether all peers have arrived.
  bool poll();
  bool has_arrived(int peer) const;
  bool is_lost(int peer) const;

  // Valid until the next post.
  const Label& label(int peer) const;
  const std::byte* inbox(int peer) const;

 private:
  struct Link {
    Address address;
    std::span<std::byte> incoming;
    std::span<std::byte> outgoing;  // Empty until a parcel is put.
    std::optional<Mpi::Request> receive;
    std::optional<Mpi::Request> send;
    bool has_left = false;
  };

  std::span<std::byte> pack(const std::byte* bytes, int64_t length);

  Network& network_;
  int own_tag_;
  std::vector<Link> links_;
  std::vector<int> link_of_;             // By peer.
  std::unique_ptr<std::byte[]> memory_;  // The outgoing messages end to end, then the room for each incoming.
  int64_t packed_bytes_ = 0;
};

}  // namespace shoal::comm
