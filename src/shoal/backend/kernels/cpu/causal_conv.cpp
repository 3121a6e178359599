#include "shoal/backend/kernels/cpu/causal_conv.h"

#include <algorithm>

#include "shoal/backend/kernels/cpu/scratch.h"
#include "shoal/core/parallel.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shoal/backend/kernels/cpu/causal_conv.cpp"
#include <hwy/foreach_target.h>
#include "shoal/backend/kernels/cpu/simd-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

// A task takes a block of channels, and widens a few tokens of them at a time into the L1 cache.
constexpr int64_t kChannels = 256;
constexpr int64_t kTokens = 16;
constexpr int64_t kUsualTaps = 4;

// All of its buffers are fp32 rows that lie kChannels apart.
class ChannelBlock {
 public:
  ChannelBlock(const CausalConv& conv, int64_t first)
      : x_(conv.x), taps_(conv.taps), first_(first), width_(std::min(kChannels, conv.x.columns - first)) {
    thread_local Scratch scratch;
    const int64_t window = (taps_ - 1 + kTokens) * kChannels;
    weights_ = scratch.floats(2 * (taps_ * kChannels + window));
    weight_gradients_ = weights_ + taps_ * kChannels;
    inputs_ = weight_gradients_ + taps_ * kChannels;
    sum_gradients_ = inputs_ + window;
    transpose_weights(conv.weight + first * taps_);
  }

  void forward(const SequenceState& sequence, const Matrix& out) const {
    for (int64_t begin = sequence.begin; begin < sequence.end; begin += kTokens) {
      const int64_t count = std::min(kTokens, sequence.end - begin);
      load_inputs(sequence, begin, count);
      for (int64_t row = 0; row < count; ++row) {
        prefetch_token(begin + row + kTokens, {&x_, &out});
        activate(inputs_ + row * kChannels, out.at(begin + row, first_));
      }
      if (begin + count < sequence.end || sequence.after == nullptr) continue;
      for (int64_t row = 0; row < taps_ - 1; ++row) {
        std::copy_n(inputs_ + (count + row) * kChannels, width_, sequence.after + row * x_.columns + first_);
      }
    }
  }

  void backward(std::span<const SequenceState> sequences, const Matrix& out_gradient,
                const Matrix& x_gradient, float* weight_gradient) const {
    std::fill_n(weight_gradients_, taps_ * kChannels, 0.0F);
    const int64_t overlap = (taps_ - 1) * kChannels;
    // An input reaches the sums of the next taps - 1 tokens too, so the tokens are taken from the end.
    for (const SequenceState& sequence : sequences) {
      std::fill_n(sum_gradients_, overlap, 0.0F);
      for (int64_t end = sequence.end; end > sequence.begin; end -= kTokens) {
        const int64_t count = std::min(kTokens, end - sequence.begin), begin = end - count;
        std::copy_backward(sum_gradients_, sum_gradients_ + overlap,
                           sum_gradients_ + count * kChannels + overlap);
        load_inputs(sequence, begin, count);
        for (int64_t row = 0; row < count; ++row) {
          prefetch_token(begin + row - kTokens, {&x_, &out_gradient, &x_gradient});
          activate_backward(row, out_gradient.at(begin + row, first_));
        }
        for (int64_t row = 0; row < count; ++row) input_gradient(row, x_gradient.at(begin + row, first_));
        add_weight_gradients(count);
      }
    }
    for (int64_t i = 0; i < width_ * taps_; ++i) {
      weight_gradient[first_ * taps_ + i] = weight_gradients_[i % taps_ * kChannels + i / taps_];
    }
  }

 private:
  // Decoding repeats this for every token, so the usual four taps are moved by whole vectors.
  void transpose_weights(const float* stored) const {
    int64_t channel = 0;
    for (; taps_ == kUsualTaps && channel + kLanes <= width_; channel += kLanes) {
      Vector taps[kUsualTaps];
      hn::LoadInterleaved4(Wide(), stored + kUsualTaps * channel, taps[0], taps[1], taps[2], taps[3]);
      for (int64_t tap = 0; tap < kUsualTaps; ++tap)
        hn::Store(taps[tap], Wide(), weights_ + tap * kChannels + channel);
    }
    for (; channel < width_; ++channel) {
      for (int64_t tap = 0; tap < taps_; ++tap)
        weights_[tap * kChannels + channel] = stored[channel * taps_ + tap];
    }
  }

  void prefetch_token(int64_t token, std::initializer_list<const Matrix*> matrices) const {
    if (token < 0 || token >= x_.rows) return;
    for (const Matrix* matrix : matrices) prefetch_values(matrix->at(token, first_), width_);
  }

  // Loads `count` tokens, after the taps - 1 that precede them.
  void load_inputs(const SequenceState& sequence, int64_t begin, int64_t count) const {
    float* to = inputs_;
    for (int64_t token = begin - (taps_ - 1); token < begin + count; ++token, to += kChannels) {
      if (token >= sequence.begin) {
        convert(x_.at(token, first_), {to}, width_);
      } else if (sequence.before == nullptr) {
        std::fill_n(to, width_, 0.0F);
      } else {
        std::copy_n(sequence.before + (token - sequence.begin + taps_ - 1) * x_.columns + first_, width_, to);
      }
    }
  }

  // The sum over taps of weight times row, for rows that are `step` values apart.
  template <typename D>
  static HWY_INLINE hn::Vec<D> convolve(D d, const float* weights, int64_t taps, const float* rows,
                                        int64_t step) {
    auto sum = hn::Zero(d);
    const auto add = [&](int64_t count) HWY_ATTR {
      for (int64_t tap = 0; tap < count; ++tap) {
        sum = hn::MulAdd(hn::LoadU(d, weights + tap * kChannels), hn::LoadU(d, rows + tap * step), sum);
      }
    };
    taps == kUsualTaps ? add(kUsualTaps) : add(taps);  // A constant count is unrolled.
    return sum;
  }

  void activate(const float* inputs, const Array out) const {
    for_each_vector(width_, [=, weights = weights_, taps = taps_](auto d, int64_t i) HWY_ATTR {
      const auto sum = convolve(d, weights + i, taps, inputs + i, kChannels);
      store(hn::Mul(sum, sigmoid(d, sum)), d, out, i);
    });
  }

  void activate_backward(int64_t row, const Array gradient) const {
    const float* inputs = inputs_ + row * kChannels;
    float* to = sum_gradients_ + row * kChannels;
    for_each_vector(width_, [=, weights = weights_, taps = taps_](auto d, int64_t i) HWY_ATTR {
      const auto sum = convolve(d, weights + i, taps, inputs + i, kChannels), factor = sigmoid(d, sum);
      const auto derivative = hn::MulAdd(hn::Mul(sum, factor), hn::Sub(hn::Set(d, 1.0F), factor), factor);
      hn::StoreU(hn::Mul(load(d, gradient, i), derivative), d, to + i);
    });
  }

  void input_gradient(int64_t row, const Array to) const {
    const float* last = sum_gradients_ + (row + taps_ - 1) * kChannels;
    for_each_vector(width_, [=, weights = weights_, taps = taps_](auto d, int64_t i) HWY_ATTR {
      store(convolve(d, weights + i, taps, last + i, -kChannels), d, to, i);
    });
  }

  void add_weight_gradients(int64_t count) const {
    for (int64_t tap = 0; tap < taps_; ++tap) {
      const float* inputs = inputs_ + tap * kChannels;
      float* to = weight_gradients_ + tap * kChannels;
      for_each_vector(width_, [=, gradients = sum_gradients_](auto d, int64_t i) HWY_ATTR {
        hn::StoreU(hn::Add(hn::LoadU(d, to + i), convolve(d, gradients + i, count, inputs + i, kChannels)), d,
                   to + i);
      });
    }
  }

  Matrix x_;
  int64_t taps_, first_, width_;
  float* weights_;  // A row for each tap, as is the next.
  float* weight_gradients_;
  float* inputs_;         // The current tokens, after the taps - 1 that precede them.
  float* sum_gradients_;  // Those of SiLU's inputs: the current tokens', then the next taps - 1.
};

void causal_conv(const CausalConv& conv, std::span<const SequenceState> sequences, const Matrix& out) {
  parallel_for(ceil_div(conv.x.columns, kChannels), [&](int64_t index) {
    const ChannelBlock block(conv, index * kChannels);
    for (const SequenceState& sequence : sequences) block.forward(sequence, out);
  });
}

void causal_conv_backward(const CausalConv& conv, std::span<const SequenceState> sequences,
                          const Matrix& out_gradient, const Matrix& x_gradient, float* weight_gradient) {
  parallel_for(ceil_div(conv.x.columns, kChannels), [&](int64_t index) {
    ChannelBlock(conv, index * kChannels).backward(sequences, out_gradient, x_gradient, weight_gradient);
  });
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(causal_conv);
HWY_EXPORT(causal_conv_backward);

void causal_conv(const CausalConv& conv, std::span<const SequenceState> sequences, const Matrix& out) {
  HWY_DYNAMIC_DISPATCH(causal_conv)(conv, sequences, out);
}

void causal_conv_backward(const CausalConv& conv, std::span<const SequenceState> sequences,
                          const Matrix& out_gradient, const Matrix& x_gradient, float* weight_gradient) {
  HWY_DYNAMIC_DISPATCH(causal_conv_backward)(conv, sequences, out_gradient, x_gradient, weight_gradient);
}

}  // namespace shoal::kernels
#endif
