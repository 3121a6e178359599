#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace shoal::comm {

// What Shoal uses of MPI. It is a module of its own, so that the program starts where MPI is not installed.
// Calls come from one thread at a time; only start() and finish() block, and one thread makes both.
class Mpi {
 public:
  static constexpr const char* kModule = "mpi";
  static constexpr const char* kSymbol = "shoal_mpi";  // A function that returns an Mpi*.

  using Request = int;

  struct Place {
    int rank;
    int size;
  };

  virtual ~Mpi() = default;

  virtual Place start() = 0;
  virtual void finish() = 0;

  // The bytes, fewer than 2^31, must last until the request is done.
  virtual Request send(int rank, int tag, std::span<const std::byte> bytes) = 0;
  virtual Request receive(int rank, int tag, std::span<std::byte> buffer) = 0;

  // Sends bytes that last for ever.
  virtual void notify(int rank, int tag, std::span<const std::byte> bytes) = 0;

  // Nothing until the request is done, which ends it; then, for a receive, the length of the message.
  virtual std::optional<int64_t> poll(Request request) = 0;
};

}  // namespace shoal::comm
