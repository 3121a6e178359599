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

// Some consecutive elements of one parameter. `after` may be `before`; if it is not, `before` stays intact.
struct UpdateArrays {
  int64_t count;
  float* gradient;  // Overwritten by a formula that yields a direction.
  UpdateValues before, after;
  Array rounded;  // Also receives the new weights, unless null.
};

// The kernels that every kind of device has. All pointers are to its memory, and all matrices have contiguous
// rows. On a GPU each call only queues its work, on the calling thread's current stream. Sizes may be zero.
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

  // RoPE. x and out are [tokens, heads x head_dim], and cos and sin are [tokens, pairs]. Element i of a head
  // is rotated with element i + pairs, and the rest of the head is copied. `reverse` is the backward pass.
  virtual void rotate(const Matrix& x, const Matrix& cos, const Matrix& sin, int64_t head_dim, bool reverse,
                      const Matrix& out) const = 0;

  // out = activation(gate) * up, and its gradients.
  virtual void gated_activation(Activation activation, int64_t count, Array gate, Array up,
                                Array out) const = 0;
  virtual void gated_activation_backward(Activation activation, int64_t count, Array gate, Array up,
                                         Array out_gradient, Array gate_gradient,
                                         Array up_gradient) const = 0;

  // Adds the values' squares to `*sum`, in a fixed order. It becomes non-finite if any value is.
  virtual void add_squares(const float* values, int64_t count, double* sum) const = 0;
};

// Where some tokens belong in the KV cache.
struct TokenPlaces {
  const int32_t* positions;     // One for each token.
  const int32_t* table_starts;  // One for each token: where its sequence's blocks begin in `tables`.
  const int32_t* tables;
};

// Each query sees the cached keys of its sequence up to its own position.
struct CachedAttention {
  Matrix queries;  // fp32 [tokens, heads x head size]; neighbouring heads share a key head.
  KvLayer cache;
  TokenPlaces places;
  int64_t longest;  // No position reaches this.
  int64_t window;   // A query sees this many keys, its own included.
  float scale;
  Matrix key_bias;    // fp32 [heads, positions], added to the scaled scores; or empty.
  float softcap = 0;  // As in ops::AttentionShape.
};

// A GPU takes paged attention token by token, with its tables in device memory.
class GpuKernelSet : public KernelSet {
 public:
  // Rounds fp32 [tokens, key heads x head size] keys and values into the cache.
  virtual void store_in_cache(const Matrix& keys, const Matrix& values, const KvLayer& cache,
                              const TokenPlaces& places) const = 0;

  // Made for decoding, and right for any tokens. `out` is fp32, shaped like the queries.
  virtual void attend_cached(const CachedAttention& attention, const Matrix& out) const = 0;

  // For decoding: fp32 x times the transpose of quantized weights, into fp32. Unless `picks` is null the
  // weights are a stack of matrices, and it names one for each row of `out`; each row of x serves as many of
  // those.
  virtual void multiply_quantized(const Matrix& x, const QuantizedMatrix& weights, const int64_t* picks,
                                  const Matrix& out) const = 0;

  virtual void dequantize(const QuantizedMatrix& weights, const Matrix& out) const = 0;
};

}  // namespace shoal::kernels
