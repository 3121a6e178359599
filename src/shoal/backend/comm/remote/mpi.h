#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace shoal::comm {

// The part of MPI that Shoal uses. A separate module implements it, so that the program starts without MPI.
// Calls come from one thread at a time. Only start() and finish() block, and the same thread calls both.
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

  // The buffer must be smaller than 2 GiB, and must stay alive until the request completes.
  virtual Request send(int rank, int tag, std::span<const std::byte> bytes) = 0;
  virtual Request receive(int rank, int tag, std::span<std::byte> buffer) = 0;

  // Sends without tracking completion, so `bytes` must have static lifetime.
  virtual void notify(int rank, int tag, std::span<const std::byte> bytes) = 0;

  // Returns nothing while the request is pending. Then it frees the request and returns the received length.
  virtual std::optional<int64_t> poll(Request request) = 0;
};

}  // namespace shoal::comm
