#include "shoal/backend/comm/local/rendezvous.h"

#include <algorithm>
#include <map>
#include <sstream>
#include <thread>
#include <utility>
#include <vector>

#include "shoal/backend/comm/local/socket.h"
#include "shoal/core/error.h"
#include "shoal/core/strings.h"

// Rank 0 is the host. Each guest sends it "RANK SIZE", and is answered with a seat or with the host's error.
namespace shoal::comm {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::string_view kRenameAdvice = "give each job its own SHOAL_JOB or MASTER_PORT";

[[noreturn]] void fail_as_late(const Meeting& meeting, const std::vector<int>& ranks) {
  fail("rank ", join(ranks, " and rank "), " of ", meeting.size, " did not join the job \"", meeting.job,
       "\" within ", meeting.timeout.count(),
       " s; all ranks must run on one host, and SHOAL_JOIN_TIMEOUT sets a longer wait");
}

class Host {
 public:
  explicit Host(const Meeting& meeting) : meeting_(meeting) {
    sockets_.push_back(listen_at(meeting.job));
    require(static_cast<bool>(sockets_[kListener]), "the job \"", meeting.job, "\" already has a rank 0; ",
            kRenameAdvice);
  }

  Descriptor seat_everyone(int64_t bytes) {
    try {
      wait_for_guests();
    } catch (const PeerLost&) {
      throw;  // The guests see their sockets close, and throw the same.
    } catch (const Error& error) {
      for (size_t guest = 1; guest < sockets_.size(); ++guest) send_message(sockets_[guest], {error.what()});
      throw;
    }
    // The name is freed first, as a seated guest may go straight on to another meeting under it.
    sockets_[kListener] = Descriptor();
    const Descriptor memory = create_memory(bytes);
    // All seats are reserved before any is given out, or a quick guest would take the rest for lost.
    std::vector<Descriptor> seats(meeting_.size);
    for (int rank = 0; rank < meeting_.size; ++rank) seats[rank] = reserve_seat(memory, rank);
    for (const auto& [socket, rank] : ranks_) {
      send_message(sockets_[socket], {"seat", std::move(seats[rank])});
    }
    return std::move(seats[0]);
  }

 private:
  static constexpr size_t kListener = 0;

  void wait_for_guests() {
    const Deadline deadline = Clock::now() + meeting_.timeout;
    while (std::ssize(ranks_) + 1 < meeting_.size) {
      const std::optional<size_t> ready = wait_for_any(sockets_, deadline);
      if (!ready) fail_as_late(meeting_, missing_ranks());
      if (*ready != kListener) {
        hear(*ready);
      } else if (Descriptor caller = accept_caller(sockets_[kListener])) {
        sockets_.push_back(std::move(caller));
      }
    }
  }

  void hear(size_t socket) {
    const std::optional<Message> greeting = receive_message(sockets_[socket]);
    if (!greeting) {
      const std::string who = ranks_.contains(socket) ? concat("rank ", ranks_[socket]) : "a rank";
      throw PeerLost(concat(who, " ended while the job was starting"));
    }
    int rank = 0;
    int size = 0;
    std::istringstream(greeting->text) >> rank >> size;
    require(size == meeting_.size, "rank 0 of the job \"", meeting_.job, "\" expects ", meeting_.size,
            " ranks, but rank ", rank, " expects ", size, "; set one WORLD_SIZE, and ", kRenameAdvice);
    require(rank > 0 && rank < size && !has_come(rank), "the job \"", meeting_.job, "\" already has a rank ",
            rank, "; ", kRenameAdvice);
    ranks_[socket] = rank;
  }

  bool has_come(int rank) const {
    return std::any_of(ranks_.begin(), ranks_.end(), [&](const auto& guest) { return guest.second == rank; });
  }

  std::vector<int> missing_ranks() const {
    std::vector<int> missing;
    for (int rank = 1; rank < meeting_.size; ++rank) {
      if (!has_come(rank)) missing.push_back(rank);
    }
    return missing;
  }

  const Meeting& meeting_;
  std::vector<Descriptor> sockets_;
  std::map<size_t, int> ranks_;  // By index into sockets_.
};

Descriptor reach_host(const Meeting& meeting) {
  const Deadline deadline = Clock::now() + meeting.timeout;
  for (std::chrono::microseconds pause(100); Clock::now() < deadline;) {
    if (Descriptor socket = connect_to(meeting.job)) return socket;
    std::this_thread::sleep_for(pause);
    pause = std::min(2 * pause, std::chrono::microseconds(20'000));
  }
  fail_as_late(meeting, {0});
}

Descriptor ask_for_seat(const Meeting& meeting) {
  const Descriptor host = reach_host(meeting);
  send_message(host, {concat(meeting.rank, " ", meeting.size)});
  // Longer than the host waits, since its error can say who is missing.
  if (!wait_for_any({&host, 1}, Clock::now() + 2 * meeting.timeout)) fail_as_late(meeting, {0});
  std::optional<Message> answer = receive_message(host);
  if (!answer) throw PeerLost("rank 0 left while the job was starting");
  ensure(static_cast<bool>(answer->attachment), answer->text);
  return std::move(answer->attachment);
}

}  // namespace

Seat meet(const Meeting& meeting, int64_t bytes) {
  ensure(meeting.rank >= 0 && meeting.rank < meeting.size, "there is no rank ", meeting.rank, " of ",
         meeting.size);
  return {meeting.rank == 0 ? Host(meeting).seat_everyone(bytes) : ask_for_seat(meeting), meeting.rank,
          meeting.size};
}

}  // namespace shoal::comm
