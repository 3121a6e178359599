#include "shoal/backend/comm/remote/mpi.h"

#include <mpi.h>

#include <array>

#include "shoal/core/error.h"

namespace shoal::comm {
namespace {

void check(int code) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  fail("MPI failed: ", text.data());
}

// Requests cross the module's boundary as MPI's Fortran handles, which are integers in every implementation.
class Library final : public Mpi {
 public:
  Place start() override {
    int threading = 0;
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &threading));
    ensure(threading >= MPI_THREAD_SERIALIZED, "this MPI library was built without support for threads");
    check(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
    Place place{};
    check(MPI_Comm_rank(MPI_COMM_WORLD, &place.rank));
    check(MPI_Comm_size(MPI_COMM_WORLD, &place.size));
    return place;
  }

  void finish() override { check(MPI_Finalize()); }

  Request send(int rank, int tag, std::span<const std::byte> bytes) override {
    MPI_Request request{};
    check(MPI_Isend(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, rank, tag, MPI_COMM_WORLD,
                    &request));
    return MPI_Request_c2f(request);
  }

  Request receive(int rank, int tag, std::span<std::byte> buffer) override {
    MPI_Request request{};
    check(MPI_Irecv(buffer.data(), static_cast<int>(buffer.size()), MPI_BYTE, rank, tag, MPI_COMM_WORLD,
                    &request));
    return MPI_Request_c2f(request);
  }

  void notify(int rank, int tag, std::span<const std::byte> bytes) override {
    MPI_Request request = MPI_Request_f2c(send(rank, tag, bytes));
    check(MPI_Request_free(&request));
  }

  std::optional<int64_t> poll(Request handle) override {
    MPI_Request request = MPI_Request_f2c(handle);
    MPI_Status status{};
    int is_done = 0;
    check(MPI_Test(&request, &is_done, &status));
    if (is_done == 0) return std::nullopt;
    int length = 0;
    check(MPI_Get_count(&status, MPI_BYTE, &length));
    return length;
  }
};

}  // namespace
}  // namespace shoal::comm

extern "C" shoal::comm::Mpi* shoal_mpi() { return new shoal::comm::Library(); }
