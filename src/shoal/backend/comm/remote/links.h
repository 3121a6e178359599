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

// A group's connections to its members on other hosts. In each round, every pair exchanges one MPI message: a
// Label followed by a payload, which may be empty. Receive buffers fit the largest message, so that a peer in
// the wrong call can be reported. A message without even a Label means that its sender has left the group.
class Links {
 public:
  struct Address {
    int peer;  // Its rank in the group.
    int rank;  // Its global rank.
    int tag;
  };

  // One round's payloads total at most `round_bytes`. `addresses` must be sorted by peer.
  Links(Network& network, std::span<const Address> addresses, int own_tag, int64_t round_bytes);
  Links(const Links&) = delete;
  Links& operator=(const Links&) = delete;
  ~Links();

  void send_to_all(const std::byte* bytes, int64_t length);
  void send_to(int peer, const std::byte* bytes, int64_t length);
  void post(const Label& label);

  // Advances the round's transfers, and returns whether all peers have arrived.
  bool poll();
  bool has_arrived(int peer) const;
  bool is_lost(int peer) const;

  // The results are valid until the next post().
  const Label& label(int peer) const;
  const std::byte* inbox(int peer) const;

 private:
  struct Link {
    Address address;
    std::span<std::byte> incoming;
    std::span<std::byte> outgoing;  // Empty until this round has a payload for it.
    std::optional<Mpi::Request> receive;
    std::optional<Mpi::Request> send;
    bool has_left = false;
  };

  std::span<std::byte> pack(const std::byte* bytes, int64_t length);

  Network& network_;
  int own_tag_;
  std::vector<Link> links_;
  std::vector<int> link_of_;             // Maps a peer to its index in links_.
  std::unique_ptr<std::byte[]> memory_;  // The outgoing messages, followed by a receive buffer for each link.
  int64_t packed_bytes_ = 0;
};

}  // namespace shoal::comm
