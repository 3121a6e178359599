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

// This process's MPI connection to all ranks of the job. It is thread-safe, and no call blocks.
//
// MPI would wait forever for a cut link or a dead host, so a background thread exchanges heartbeats with the
// other ranks. That thread also calls MPI_Init and MPI_Finalize, so that the process can time out on them.
class Network {
 public:
  static constexpr int kFirstGroupTag = 1;

  // A process may call this once. The network lasts until the process exits.
  static Network& join(Mpi::Place expected, const Timeouts& timeouts);

  // Returns a tag on which no other group of this process receives.
  int new_tag() { return ++last_tag_; }

  Mpi::Request send(int rank, int tag, std::span<const std::byte> bytes);
  Mpi::Request receive(int rank, int tag, std::span<std::byte> buffer);
  std::optional<int64_t> poll(Mpi::Request request);

  // Sends the empty message that tells a peer that this rank has left a group, if that is still possible.
  void send_disconnect(int rank, int tag) noexcept;

  // Takes ownership of buffers that abandoned MPI requests may still access.
  void keep_alive(std::unique_ptr<std::byte[]> memory);

  std::chrono::seconds link_timeout() const { return link_timeout_; }

  // Returns whether the rank has sent no heartbeat for link_timeout().
  bool is_silent(int rank) const;

  // Returns whether the rank exited long enough ago for its last messages to have arrived.
  bool has_ended(int rank) const;

 private:
  struct Peer {
    Mpi::Request heartbeat = 0;
    std::byte buffer{};
    std::atomic<int64_t> quiet_ticks = 0;  // Unlike a clock, ticks stop while the job is suspended.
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

  std::mutex mutex_;  // Guards MPI and all members below.
  std::condition_variable changed_;
  std::vector<std::unique_ptr<std::byte[]>> kept_;
  std::optional<int> exit_status_;
  std::optional<std::string> failure_;  // The background thread's error.
  bool is_finishing_ = false;
  bool is_finished_ = false;
};

// Loads the module without starting MPI, or throws an InputError that says what to install.
Module load_mpi_module();

// Sleeps for a small fraction of the time waited so far. Callers poll because MPI has no timed wait.
void pause_between_polls(std::chrono::nanoseconds waited);

}  // namespace shoal::comm
