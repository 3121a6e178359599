#include "shoal/backend/comm/remote/network.h"

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <thread>
#include <utility>

#include "shoal/core/error.h"
#include "shoal/core/module.h"

namespace shoal::comm {
namespace {

using namespace std::chrono_literals;

// A heartbeat is an empty message, except that an exiting process sends a last one of one byte.
constexpr int kHeartbeatTag = 0;
constexpr std::byte kExiting[1] = {};

constexpr auto kTick = 100ms;
constexpr auto kLongestBeat = 5s;
constexpr auto kExitPoll = 5ms;

// A failed rank waits this long for the others to exit, so that all can report their errors before mpirun
// kills them. It is also how long a message may take to arrive after its sender has exited.
constexpr auto kExitGrace = 1s;

// The time allowed for MPI_Finalize, which waits for all ranks.
constexpr auto kFinishTime = 3s;

}  // namespace

Module load_mpi_module() {
  require(fs::exists(Module::path_of(Mpi::kModule)), "a job that spans several hosts needs ",
          Module::path_of(Mpi::kModule),
          ", which is built where MPI is installed; install libopenmpi-dev and build again");
  try {
    return Module(Mpi::kModule);
  } catch (const InputError& error) {
    reject(error.what(), "; install openmpi-bin on every host");
  }
}

Network::Network(Mpi::Place place, std::chrono::seconds link_timeout)
    : mpi_(load_mpi_module().find<Mpi*()>(Mpi::kSymbol)()),
      place_(place),
      link_timeout_(link_timeout),
      peers_(place.size) {}

Network& Network::join(Mpi::Place expected, const Timeouts& timeouts) {
  static std::atomic<Network*> only = nullptr;  // Never freed, as its thread may be in MPI at exit.
  ensure(only == nullptr, "a process can join a job on several hosts only once");
  Network* network = only = new Network(expected, timeouts.link);
  std::promise<void> started;
  std::future<void> start = started.get_future();
  std::thread(&Network::run, network, std::move(started)).detach();
  ensure(start.wait_for(timeouts.join) == std::future_status::ready, "the job's ", expected.size,
         " ranks did not all join over MPI within ", timeouts.join.count(),
         " s; SHOAL_JOIN_TIMEOUT sets a longer wait");
  start.get();
  ::on_exit([](int status, void* self) { static_cast<Network*>(self)->close(status); }, network);
  return *network;
}

std::unique_lock<std::mutex> Network::lock_while_open() {
  std::unique_lock lock(mutex_);
  if (failure_) fail(*failure_);
  ensure(!exit_status_, "the process is exiting");
  return lock;
}

Mpi::Request Network::send(int rank, int tag, std::span<const std::byte> bytes) {
  const auto lock = lock_while_open();
  return mpi_->send(rank, tag, bytes);
}

Mpi::Request Network::receive(int rank, int tag, std::span<std::byte> buffer) {
  const auto lock = lock_while_open();
  return mpi_->receive(rank, tag, buffer);
}

std::optional<int64_t> Network::poll(Mpi::Request request) {
  const auto lock = lock_while_open();
  return mpi_->poll(request);
}

void Network::send_disconnect(int rank, int tag) noexcept {
  try {
    const auto lock = lock_while_open();
    mpi_->notify(rank, tag, {});
  } catch (const Error&) {
    return;  // The rank will miss the heartbeats instead.
  }
}

void Network::keep_alive(std::unique_ptr<std::byte[]> memory) {
  const std::scoped_lock lock(mutex_);
  kept_.push_back(std::move(memory));
}

bool Network::is_silent(int rank) const {
  return !peers_[rank].is_exiting && peers_[rank].quiet_ticks.load() * kTick >= link_timeout_;
}

bool Network::has_ended(int rank) const {
  return peers_[rank].is_exiting && peers_[rank].quiet_ticks.load() * kTick >= kExitGrace;
}

void Network::run(std::promise<void> started) {
  // Stop signals are blocked here and in the threads that MPI starts, so the program's own threads get them.
  sigset_t stops;
  sigemptyset(&stops);
  for (const int signal : {SIGINT, SIGTERM}) sigaddset(&stops, signal);
  ::pthread_sigmask(SIG_BLOCK, &stops, nullptr);
  try {
    const Mpi::Place place = mpi_->start();
    require(place.rank == place_.rank && place.size == place_.size, "the environment makes this rank ",
            place_.rank, " of ", place_.size, ", but MPI makes it rank ", place.rank, " of ", place.size,
            "; let srun, or the mpirun of the MPI that Shoal was built with, start each rank itself, and "
            "unset RANK and WORLD_SIZE");
  } catch (const Error&) {
    started.set_exception(std::current_exception());
    return;
  }
  started.set_value();
  std::optional<std::string> failure;
  try {
    heartbeat_until_exit();
    if (wait_for_all_to_exit()) mpi_->finish();
  } catch (const Error& error) {
    failure = error.what();
  }
  const std::scoped_lock lock(mutex_);
  failure_ = std::move(failure);
  is_finishing_ = is_finished_ = true;
  changed_.notify_all();
}

void Network::heartbeat_until_exit() {
  const int64_t ticks_per_beat = std::min(link_timeout_ / kTick / 4, kLongestBeat / kTick);
  std::unique_lock lock(mutex_);
  for (int rank = 0; rank < place_.size; ++rank) {
    if (rank != place_.rank) {
      peers_[rank].heartbeat = mpi_->receive(rank, kHeartbeatTag, {&peers_[rank].buffer, 1});
    }
  }
  for (int64_t tick = 1; !changed_.wait_for(lock, kTick, [&] { return exit_status_.has_value(); }); ++tick) {
    if (tick % ticks_per_beat == 0) notify_all_ranks({});
    listen(/*is_new_tick=*/true);
  }
}

// MPI_Finalize is safe only if all ranks will call it, and another rank may run for much longer, as when it
// saves a model. No other thread uses MPI by now, so no lock is needed.
bool Network::wait_for_all_to_exit() {
  notify_all_ranks(kExiting);
  peers_[place_.rank].is_exiting = true;
  for (int64_t polls = 1; *exit_status_ == 0 || polls * kExitPoll < kExitGrace; ++polls) {
    listen(polls % (kTick / kExitPoll) == 0);
    if (std::all_of(peers_.begin(), peers_.end(), [](const Peer& peer) { return peer.is_exiting.load(); })) {
      const std::scoped_lock lock(mutex_);
      is_finishing_ = true;
      changed_.notify_all();
      return true;
    }
    for (int rank = 0; rank < place_.size; ++rank) {
      if (is_silent(rank)) return false;
    }
    std::this_thread::sleep_for(kExitPoll);
  }
  return false;
}

void Network::notify_all_ranks(std::span<const std::byte> message) {
  for (int rank = 0; rank < place_.size; ++rank) {
    if (rank != place_.rank) mpi_->notify(rank, kHeartbeatTag, message);
  }
}

void Network::listen(bool is_new_tick) {
  for (int rank = 0; rank < place_.size; ++rank) {
    if (rank == place_.rank) continue;
    Peer& peer = peers_[rank];
    if (is_new_tick) ++peer.quiet_ticks;
    while (!peer.is_exiting) {
      const std::optional<int64_t> length = mpi_->poll(peer.heartbeat);
      if (!length) break;
      peer.quiet_ticks = 0;
      peer.is_exiting = *length > 0;
      if (!peer.is_exiting) peer.heartbeat = mpi_->receive(rank, kHeartbeatTag, {&peer.buffer, 1});
    }
  }
}

void Network::close(int exit_status) {
  std::unique_lock lock(mutex_);
  exit_status_ = exit_status;
  changed_.notify_all();
  changed_.wait(lock, [&] { return is_finishing_; });
  // mpirun reports a failure if a rank exits without MPI_Finalize, so a successful rank waits longer for it.
  const auto limit = exit_status == 0 ? std::max(kFinishTime, link_timeout_) : kFinishTime;
  changed_.wait_for(lock, limit, [&] { return is_finished_; });
}

void pause_between_polls(std::chrono::nanoseconds waited) {
  if (waited < 500us) return std::this_thread::yield();
  std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(waited / 16, 5ms));
}

}  // namespace shoal::comm
