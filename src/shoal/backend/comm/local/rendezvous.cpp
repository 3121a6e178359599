#include <algorithm>
#include <map>
#include <sstream>
#include <thread>
#include <utility>
#include <vector>

#include "shoal/backend/comm/local/shared_memory.h"
#include "shoal/backend/comm/local/socket.h"
#include "shoal/core/error.h"
#include "shoal/core/strings.h"

// Rank 0 is the server. Each client sends "RANK SIZE", and receives a descriptor or the server's error.
namespace shoal::comm {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::string_view kRenameAdvice = "give each job its own SHOAL_JOB or MASTER_PORT";

[[noreturn]] void fail_as_late(const RendezvousOptions& options, const std::vector<int>& ranks) {
  fail("rank ", join(ranks, " and rank "), " of ", options.size, " did not join the job \"", options.job,
       "\" within ", options.timeout.count(),
       " s; all ranks must run on one host, and SHOAL_JOIN_TIMEOUT sets a longer wait");
}

class RendezvousServer {
 public:
  explicit RendezvousServer(const RendezvousOptions& options) : options_(options) {
    sockets_.push_back(listen_at(options.job));
    require(static_cast<bool>(sockets_[kListener]), "the job \"", options.job, "\" already has a rank 0; ",
            kRenameAdvice);
  }

  Descriptor distribute_handles(int64_t bytes) {
    try {
      wait_for_clients();
    } catch (const PeerLost&) {
      throw;  // The clients see their sockets close, and throw PeerLost too.
    } catch (const Error& error) {
      for (size_t client = 1; client < sockets_.size(); ++client)
        send_message(sockets_[client], {error.what()});
      throw;
    }
    // The socket's name is freed first, because a client may at once start another rendezvous under it.
    sockets_[kListener] = Descriptor();
    const Descriptor memory = create_memory(bytes);
    // All locks are taken before any handle is sent, or a quick client would think that the rest had died.
    std::vector<Descriptor> handles(options_.size);
    for (int rank = 0; rank < options_.size; ++rank) handles[rank] = open_with_lock(memory, rank);
    for (const auto& [socket, rank] : ranks_) {
      send_message(sockets_[socket], {"handle", std::move(handles[rank])});
    }
    return std::move(handles[0]);
  }

 private:
  static constexpr size_t kListener = 0;

  void wait_for_clients() {
    const Deadline deadline = Clock::now() + options_.timeout;
    while (std::ssize(ranks_) + 1 < options_.size) {
      const std::optional<size_t> ready = wait_for_any(sockets_, deadline);
      if (!ready) fail_as_late(options_, missing_ranks());
      if (*ready != kListener) {
        receive_handshake(*ready);
      } else if (Descriptor client = accept_client(sockets_[kListener])) {
        sockets_.push_back(std::move(client));
      }
    }
  }

  void receive_handshake(size_t socket) {
    const std::optional<Message> handshake = receive_message(sockets_[socket]);
    if (!handshake) {
      const std::string who = ranks_.contains(socket) ? concat("rank ", ranks_[socket]) : "a rank";
      throw PeerLost(concat(who, " ended while the job was starting"));
    }
    int rank = 0;
    int size = 0;
    std::istringstream(handshake->text) >> rank >> size;
    require(size == options_.size, "rank 0 of the job \"", options_.job, "\" expects ", options_.size,
            " ranks, but rank ", rank, " expects ", size, "; set one WORLD_SIZE, and ", kRenameAdvice);
    require(rank > 0 && rank < size && !has_joined(rank), "the job \"", options_.job,
            "\" already has a rank ", rank, "; ", kRenameAdvice);
    ranks_[socket] = rank;
  }

  bool has_joined(int rank) const {
    return std::any_of(ranks_.begin(), ranks_.end(),
                       [&](const auto& client) { return client.second == rank; });
  }

  std::vector<int> missing_ranks() const {
    std::vector<int> missing;
    for (int rank = 1; rank < options_.size; ++rank) {
      if (!has_joined(rank)) missing.push_back(rank);
    }
    return missing;
  }

  const RendezvousOptions& options_;
  std::vector<Descriptor> sockets_;
  std::map<size_t, int> ranks_;  // Maps an index into sockets_ to that client's rank.
};

Descriptor connect_to_server(const RendezvousOptions& options) {
  const Deadline deadline = Clock::now() + options.timeout;
  for (std::chrono::microseconds pause(100); Clock::now() < deadline;) {
    if (Descriptor socket = connect_to(options.job)) return socket;
    std::this_thread::sleep_for(pause);
    pause = std::min(2 * pause, std::chrono::microseconds(20'000));
  }
  fail_as_late(options, {0});
}

Descriptor request_handle(const RendezvousOptions& options) {
  const Descriptor server = connect_to_server(options);
  send_message(server, {concat(options.rank, " ", options.size)});
  // The server should time out first, because its error can say which ranks are missing.
  if (!wait_for_any({&server, 1}, Clock::now() + 2 * options.timeout)) fail_as_late(options, {0});
  std::optional<Message> answer = receive_message(server);
  if (!answer) throw PeerLost("rank 0 left while the job was starting");
  ensure(static_cast<bool>(answer->attachment), answer->text);
  return std::move(answer->attachment);
}

}  // namespace

SharedMemoryHandle rendezvous(const RendezvousOptions& options, int64_t bytes) {
  ensure(options.rank >= 0 && options.rank < options.size, "there is no rank ", options.rank, " of ",
         options.size);
  return {options.rank == 0 ? RendezvousServer(options).distribute_handles(bytes) : request_handle(options),
          options.rank, options.size};
}

}  // namespace shoal::comm
