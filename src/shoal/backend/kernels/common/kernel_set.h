#pragma once

#include <array>

#include "shoal/backend/kernels/common/activation.h"
#include "shoal/backend/kernels/common/array.h"
#include "shoal/backend/kernels/common/formulas.h"
#include "shoal/backend/kernels/common/kv_layer.h"
#include "shoal/backend/kernels/common/quantization.h"

namespace shoal::kernels {

struct UpdateValues {
  float* master;
  std::array<float*, kMaxStates> state;
};

// A contiguous range of one parameter. The update is in place if `after` equals `before`. Otherwise `before`
// is left intact, so that the step can be undone.
struct UpdateArrays {
  int64_t count;
  float* gradient;  // Overwritten by a formula that yields a direction.
  UpdateValues before, after;
  Array rounded;  // Unless this is null, it receives the new weights in its own dtype.
};

// RoPE rotates the first 2 x pairs elements of each head, and copies the rest.
struct RotaryArguments {
  Matrix cos, sin;  // fp32 [tokens, pairs]
  int64_t head_dim;
  bool interleaved;  // Pair i is the elements 2i and 2i + 1, rather than i and i + pairs.
  bool reverse;      // The backward pass.
};

// The kernels that the CPU and every GPU implement. All pointers are to that device's memory, all matrices
// have contiguous rows, and sizes may be zero. On a GPU, a call only queues work on the calling thread's
// current stream.
class KernelSet {
 public:
  virtual ~KernelSet() = default;

  // One optimizer update in a single pass over memory: it scales the gradient, applies the formula and stores
  // every result.
  virtual void update(const Formula& formula, float gradient_scale, const UpdateArrays& arrays) const = 0;

  // Divides each row of x by its root mean square and multiplies it by `weight`. The backward pass writes x's
  // gradient, and adds the weight's gradient to `weight_gradient` unless that is null.
  virtual void rms_norm(const Matrix& x, Array weight, float epsilon, const Matrix& out) const = 0;
  virtual void rms_norm_backward(const Matrix& x, Array weight, float epsilon, const Matrix& out_gradient,
                                 const Matrix& x_gradient, float* weight_gradient) const = 0;

  // RoPE. x and out are [tokens, heads x head_dim].
  virtual void rotate(const Matrix& x, const RotaryArguments& rotary, const Matrix& out) const = 0;

  // The gated linear unit of gate and up, and its gradients.
  virtual void gated_activation(Glu glu, int64_t count, Array gate, Array up, Array out) const = 0;
  virtual void gated_activation_backward(Glu glu, int64_t count, Array gate, Array up, Array out_gradient,
                                         Array gate_gradient, Array up_gradient) const = 0;

  // Adds the values' squares to `*sum`, in a fixed order. It becomes non-finite if any value is.
  virtual void add_squares(const float* values, int64_t count, double* sum) const = 0;
};

// The block tables and positions that locate a batch's tokens in the KV cache.
struct TokenPlaces {
  const int32_t* positions;     // One for each token.
  const int32_t* table_starts;  // One for each token: where its sequence's blocks begin in `tables`.
  const int32_t* tables;
};

// Causal attention of each query to the cached keys of its own sequence.
struct CachedAttention {
  Matrix queries;  // fp32 [tokens, heads x head_dim]. Consecutive heads share a KV head.
  KvLayer cache;
  TokenPlaces places;
  int64_t longest;  // An upper bound on the sequences' lengths.
  int64_t window;   // A query sees this many keys, its own included.
  float scale;
  Matrix key_bias;    // fp32 [heads, positions], added to the scaled scores; or empty.
  float softcap = 0;  // This and the next are as in ops::AttentionShape.
  const float* sinks = nullptr;
};

// The additional kernels that a GPU needs for generation.
class GpuKernelSet : public KernelSet {
 public:
  // Rounds fp32 [tokens, key heads x head size] keys and values into the cache.
  virtual void store_in_cache(const Matrix& keys, const Matrix& values, const KvLayer& cache,
                              const TokenPlaces& places) const = 0;

  // This is tuned for decoding, but is correct for prompts too. `out` is fp32 and shaped like the queries.
  virtual void attend_cached(const CachedAttention& attention, const Matrix& out) const = 0;

  // Multiplies fp32 x by the transpose of quantized weights, for decoding. If `picks` is not null, the
  // weights are a stack of experts' matrices and picks[i] selects the one for row i of `out`. Each row of x
  // then feeds out.rows / x.rows consecutive rows of `out`.
  virtual void multiply_quantized(const Matrix& x, const QuantizedMatrix& weights, const int64_t* picks,
                                  const Matrix& out) const = 0;

  virtual void dequantize(const QuantizedMatrix& weights, const Matrix& out) const = 0;
};

}  // namespace shoal::kernels
