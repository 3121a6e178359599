#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shoal/backend/comm/remote/mpi.h"
#include "shoal/backend/comm/timeouts.h"
#include "shoal/core/module.h"

namespace shoal::comm {

// This process's connection to all ranks of the job, for any number of threads. No call blocks.
//
// A cut link or a dead host sends no word, and MPI would wait for it for ever. So a thread of the network's
// trades heartbeats with the other ranks, whatever the rest of the process does. That thread also makes MPI's
// two blocking calls, at the start and at exit, so that the process can give up on them.
class Network {
 public:
  static constexpr int kFirstGroupTag = 1;

  // Once in a process. The network lasts until the process exits.
  static Network& join(Mpi::Place expected, const Timeouts& timeouts);

  // One that no other group of this process receives on.
  int new_tag() { return ++last_tag_; }

  Mpi::Request send(int rank, int tag, std::span<const std::byte> bytes);
  Mpi::Request receive(int rank, int tag, std::span<std::byte> buffer);
  std::optional<int64_t> poll(Mpi::Request request);

  // Sends an empty message, if that is still possible.
  void send_disconnect(int rank, int tag) noexcept;

  // Takes memory that abandoned requests may still touch.
  void keep_alive(std::unique_ptr<std::byte[]> memory);

  std::chrono::seconds link_timeout() const { return link_timeout_; }

  // Whether the rank has given no sign of life for link_timeout().
  bool is_silent(int rank) const;

  // Whether the rank's program has ended, long enough ago for its last messages to be here.
  bool has_ended(int rank) const;

 private:
  struct Peer {
    Mpi::Request heartbeat = 0;
    std::byte buffer{};
    std::atomic<int64_t> quiet_ticks = 0;  // Not a time, which would run on while the job is suspended.
    std::atomic<bool> is_exiting = false;
  };

  Network(Mpi::Place place, std::chrono::seconds link_timeout);

  std::unique_lock<std::mutex> lock_while_open();
  void run(std::promise<void> started);
  void heartbeat_until_exit();
  bool wait_for_all_to_exit();
  void notify_all_ranks(std::span<const std::byte> message);
  void listen(bool is_new_tick);
  void close(int exit_status);

  Mpi* mpi_;
  Mpi::Place place_;
  std::chrono::seconds link_timeout_;
  std::vector<Peer> peers_;
  std::atomic<int> last_tag_ = kFirstGroupTag;

  std::mutex mutex_;  // For MPI, and all below.
  std::condition_variable changed_;
  std::vector<std::unique_ptr<std::byte[]>> kept_;
  std::optional<int> exit_status_;
  std::optional<std::string> failure_;  // Of the network's thread.
  bool is_finishing_ = false;
  bool is_finished_ = false;
};

// It does not start MPI. If it cannot be loaded, an InputError says what to install.
Module load_mpi_module();

// Gives up the core for a small part of the time that has been waited. MPI has no wait with a time limit.
void pause_between_polls(std::chrono::nanoseconds waited);

}  // namespace shoal::comm
