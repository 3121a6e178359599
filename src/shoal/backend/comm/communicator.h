#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

namespace shoal::comm {

// Max propagates NaN, as Sum does.
enum class Reduction { Sum, Max };

// A group of ranks that make the same blocking calls in the same order, each from one thread at a time.
//
// Tensors are contiguous and read as flat; the two of one call have the same dtype. `what` names the client's
// purpose, as in "weights of model.layers.3". If the ranks differ in it or in any other argument that must
// agree, each throws an Error that describes both calls. If a rank dies or leaves, those that wait for it
// throw PeerLost. If it keeps them waiting beyond a timeout, they throw an Error that names it. After any of
// these, the group is of no further use.
//
// Reductions take fp32, fp64 and int64, and bf16 and fp16, which are summed in fp32 and rounded once. They go
// in rank order, so every rank gets the same bits on every run.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Whether calls on a GPU's tensors return once they are queued on the current stream.
  virtual bool is_async() const { return false; }

  virtual void all_reduce(const at::Tensor& values, Reduction reduction, std::string_view what) = 0;

  // `whole` becomes the parts of all ranks, in order. `part` may be this rank's slice of `whole`.
  virtual void all_gather(const at::Tensor& whole, const at::Tensor& part, std::string_view what) = 0;

  // `part` becomes this rank's slice of the sum of every `whole`. It may be that slice of `whole` itself.
  virtual void reduce_scatter(const at::Tensor& part, const at::Tensor& whole, std::string_view what) = 0;

  // Rank r gets the r-th run of `sent`, and fills the r-th run of `received`. The counts, one for each rank,
  // are the runs' lengths in elements and may be zero. The tensors do not overlap.
  virtual void all_to_all(const at::Tensor& received, std::span<const int64_t> receive_counts,
                          const at::Tensor& sent, std::span<const int64_t> send_counts,
                          std::string_view what) = 0;

  virtual void broadcast(const at::Tensor& values, int root, std::string_view what) = 0;

  virtual void barrier(std::string_view what) = 0;

  // A barrier to which `root` may come any time late, as when it waits for a user. The others sleep until
  // then, with no stall timeout, but still notice a lost rank.
  virtual void await(int root, std::string_view what) = 0;

  // The ranks that give the same `color` form a new group, in their present order. It may outlive this one,
  // and the two may be used from different threads at once. Errors go on naming ranks by their number in the
  // whole job.
  virtual std::shared_ptr<Communicator> split(int color, std::string_view what) = 0;
};

// A group of one: each call is a local copy or nothing.
std::shared_ptr<Communicator> single_rank();

}  // namespace shoal::comm
