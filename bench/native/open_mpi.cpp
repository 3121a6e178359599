// Times MPI_Allreduce.
// Usage: mpirun -n 2 bench_open_mpi BATCHES [BYTES CALLS]...
#include <mpi.h>

#include <string>
#include <vector>

#include "time_all_reduce.h"

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  try {
    for (int size = 2; size + 1 < argc; size += 2) {
      const int count = std::stoi(argv[size]) / 4;
      std::vector<float> values(count);
      shoal::bench::time_all_reduce(
          values, rank, std::stoi(argv[1]), std::stoi(argv[size + 1]),
          [&] { MPI_Allreduce(MPI_IN_PLACE, values.data(), count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); },
          [] { MPI_Barrier(MPI_COMM_WORLD); });
    }
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << "\n";
    return 1;
  }
  return MPI_Finalize();
}
