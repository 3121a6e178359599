#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

namespace shoal::comm {

// Max propagates NaN, as Sum does.
enum class Reduction { Sum, Max };

// A process group. Its ranks make the same blocking calls in the same order, each from one thread at a time.
//
// Tensors must be contiguous and are treated as flat, and both tensors of a call have the same dtype. `what`
// names the call's purpose, as in "weights of model.layers.3". If ranks disagree on it or on another
// argument, each throws an Error that describes both calls. Waiting for a rank that has died or left throws
// PeerLost, and a timeout throws an Error that names the late rank. The group is unusable after any of these.
//
// Reductions support fp32, fp64, int64, bf16 and fp16. The 16-bit types are summed in fp32 and rounded once.
// Sums are taken in rank order, so every rank gets the same bits on every run.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Returns whether calls on GPU tensors return as soon as they are queued on the current stream.
  virtual bool is_async() const { return false; }

  virtual void all_reduce(const at::Tensor& values, Reduction reduction, std::string_view what) = 0;

  // Concatenates all ranks' `part` into `whole`. `part` may be this rank's slice of `whole`.
  virtual void all_gather(const at::Tensor& whole, const at::Tensor& part, std::string_view what) = 0;

  // Sums `whole` over the ranks and writes this rank's slice to `part`, which may be that slice of `whole`.
  virtual void reduce_scatter(const at::Tensor& part, const at::Tensor& whole, std::string_view what) = 0;

  // Works like torch's all_to_all_single. The counts are the split sizes in elements, one for each rank, and
  // may be zero. The tensors must not overlap.
  virtual void all_to_all(const at::Tensor& received, std::span<const int64_t> receive_counts,
                          const at::Tensor& sent, std::span<const int64_t> send_counts,
                          std::string_view what) = 0;

  virtual void broadcast(const at::Tensor& values, int root, std::string_view what) = 0;

  virtual void barrier(std::string_view what) = 0;

  // A barrier at which `root` may arrive arbitrarily late, as when it waits for a user. The others sleep
  // without a stall timeout until then, but still notice a lost rank.
  virtual void await(int root, std::string_view what) = 0;

  // Like MPI_Comm_split, groups the ranks that pass the same `color`, in their present order. The new group
  // may outlive this one, and another thread may use it concurrently. Its errors name global ranks.
  virtual std::shared_ptr<Communicator> split(int color, std::string_view what) = 0;
};

// Returns a group of one rank, whose calls are local copies or do nothing.
std::shared_ptr<Communicator> single_rank();

// Wraps a group that works on `device` so that it accepts tensors on any device, by copying them there and
// back. A group of one rank skips those copies.
std::shared_ptr<Communicator> staged_on(at::Device device, std::shared_ptr<Communicator> group);

// The bytes that this process has sent through shared memory or the network, counted once for each receiver.
inline std::atomic<int64_t> sent_bytes = 0;

inline int64_t bytes_sent() { return sent_bytes; }

// The current training step, counted from 1, or 0 outside training. Only error messages read it.
inline std::atomic<int64_t> current_step = 0;

}  // namespace shoal::comm
