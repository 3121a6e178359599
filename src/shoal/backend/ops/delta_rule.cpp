#include "shoal/backend/ops/delta_rule.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "shoal/backend/ops/autograd.h"
#include "shoal/backend/ops/raw.h"

namespace shoal::ops {
namespace {

using kernels::SequenceState;

at::Tensor log_decay_of(const DeltaRule& rule) {
  return -rule.a_log.exp() * at::softplus(rule.a.to(at::kFloat) + rule.dt_bias);
}

at::Tensor beta_of(const DeltaRule& rule) { return rule.b.to(at::kFloat).sigmoid(); }

// The plain form, which takes all the sequences of a batch at once. Its tensors are [tokens + 1, value heads,
// width]. Their last row is zeros, and pads chunks: such a token leaves the state as it is.
class PlainDeltaRule {
 public:
  PlainDeltaRule(const DeltaHeads& heads, const at::Tensor& qkv, const at::Tensor& log_decay,
                 const at::Tensor& beta)
      : tokens_(qkv.size(0)), log_decay_(padded(log_decay).unsqueeze(2)), beta_(padded(beta).unsqueeze(2)) {
    const Tensors parts =
        padded(qkv)
            .to(at::kFloat)
            .split_with_sizes({heads.key_width(), heads.key_width(), heads.value_width()}, 1);
    const auto unit_length = [&](const at::Tensor& all) {
      const at::Tensor x = all.unflatten(1, {heads.key_heads, heads.key_dim});
      return (x * (x.square().sum(2, true) + kernels::kUnitLengthEpsilon).rsqrt())
          .repeat_interleave(heads.group(), 1);
    };
    queries_ = unit_length(parts[0]) / std::sqrt(heads.key_dim);
    keys_ = unit_length(parts[1]);
    values_ = parts[2].unflatten(1, {heads.value_heads, heads.value_dim});
    out_ = values_.new_zeros(values_.sizes());
  }

  // The next two run some of the sequences. They take and return those sequences' states, as [sequences,
  // value heads, key_dim, value_dim].

  // For sequences of one token.
  at::Tensor run_step(std::span<const SequenceState> sequences, const at::Tensor& before) {
    std::vector<int64_t> tokens;
    tokens.reserve(sequences.size());
    for (const SequenceState& sequence : sequences) tokens.push_back(sequence.begin);
    const at::Tensor indices = accelerator::upload(tokens);
    const auto row = [&](const at::Tensor& x) { return x.index_select(0, indices).unsqueeze(2); };
    const at::Tensor key = row(keys_), decayed = before * row(log_decay_).exp();
    at::Tensor after = decayed.addcmul(key.mT(), row(beta_) * (row(values_) - key.matmul(decayed)));
    out_.index_copy_(0, indices, row(queries_).matmul(after).squeeze(2));
    return after;
  }

  // The chunked form of kernels/cpu/delta_rule_chunked.cpp, for sequences that come longest first. Whatever
  // does not depend on the state is computed for all chunks at once. Step n then takes the nth chunk of every
  // sequence that has one.
  at::Tensor run_chunks(std::span<const SequenceState> sequences, at::Tensor state) {
    std::vector<int64_t> tokens, running;
    for (int64_t done = 0; done < sequences[0].end - sequences[0].begin; done += kPlainDeltaChunk) {
      running.push_back(0);
      for (const SequenceState& sequence : sequences) {
        if (sequence.begin + done >= sequence.end) break;
        ++running.back();
        for (int64_t i = 0; i < kPlainDeltaChunk; ++i) {
          tokens.push_back(sequence.begin + done + i < sequence.end ? sequence.begin + done + i : tokens_);
        }
      }
    }
    const at::Tensor indices = accelerator::upload(tokens);
    const auto in_chunks = [&](const at::Tensor& x) {  // [chunks, value heads, tokens, width]
      return x.index_select(0, indices).unflatten(0, {-1, kPlainDeltaChunk}).transpose(1, 2).contiguous();
    };
    const at::Tensor queries = in_chunks(queries_), keys = in_chunks(keys_), beta = in_chunks(beta_);
    const at::Tensor logs = in_chunks(log_decay_), start_decays = logs.cumsum(2).exp();
    // Column j sums only the tokens after j. A difference of running sums would lose a small log decay that
    // follows large ones.
    const at::Tensor decays = logs.expand({-1, -1, -1, kPlainDeltaChunk}).tril(-1).cumsum(2).exp().tril();
    const at::Tensor system = beta * keys.matmul(keys.mT()) * decays;
    const auto by_step = [&](const at::Tensor& x) { return x.split_with_sizes(running); };
    const auto solved = [&](const at::Tensor& x) {
      return by_step(at::linalg_solve_triangular(system, beta * x, /*upper=*/false, /*left=*/true,
                                                 /*unitriangular=*/true));
    };
    // The updates are U = from_values − from_state S.
    const Tensors from_values = solved(in_chunks(values_)), from_state = solved(keys * start_decays);
    const Tensors readers = by_step(queries * start_decays);
    const Tensors writers = by_step(keys * decays.narrow(2, -1, 1).mT());
    const Tensors scores = by_step(queries.matmul(keys.mT()) * decays);
    const Tensors chunk_decays = by_step(start_decays.narrow(2, -1, 1));

    Tensors outputs, final_states;
    for (size_t step = 0; step < running.size(); ++step) {
      const at::Tensor updates = from_values[step] - from_state[step].matmul(state);
      outputs.push_back(readers[step].matmul(state) + scores[step].matmul(updates));
      state = state * chunk_decays[step] + writers[step].mT().matmul(updates);
      const int64_t continuing = step + 1 < running.size() ? running[step + 1] : 0;
      if (continuing == running[step]) continue;
      final_states.insert(final_states.begin(), state.slice(0, continuing).clone());
      state = state.slice(0, 0, continuing);
    }
    out_.index_copy_(0, indices, at::cat(outputs).transpose(1, 2).flatten(0, 1));
    return at::cat(final_states);
  }

  at::Tensor result() const { return out_.narrow(0, 0, tokens_).flatten(1); }

 private:
  static at::Tensor padded(const at::Tensor& x) { return at::constant_pad_nd(x, {0, 0, 0, 1}); }

  int64_t tokens_;
  at::Tensor log_decay_, beta_, queries_, keys_, values_, out_;
};

int64_t length_of(const SequenceState& sequence) { return sequence.end - sequence.begin; }

at::Tensor plain_delta_rule(const DeltaRule& rule, std::vector<SequenceState> sequences) {
  std::ranges::stable_sort(sequences, std::greater(), length_of);
  // Autograd would keep a dozen fp32 tensors and every chunk's state until backward.
  const auto block = [heads = rule.heads, sequences](const NamedTensors& in) -> NamedTensors {
    PlainDeltaRule plain(heads, in.at("qkv"), in.at("log_decay"), in.at("beta"));
    const auto running = std::ranges::count_if(sequences, length_of);
    plain.run_chunks(sequences,
                     in.at("beta").new_zeros({running, heads.value_heads, heads.key_dim, heads.value_dim}));
    return {{"out", plain.result().to(in.at("qkv").scalar_type())}};
  };
  const NamedTensors inputs = {{"qkv", rule.qkv}, {"log_decay", log_decay_of(rule)}, {"beta", beta_of(rule)}};
  return recompute_in_backward(block, inputs, /*trains=*/false).at("out");
}

// Prompts take the chunked form. Decoding sequences do not, since each would be padded to a whole chunk.
at::Tensor plain_delta_rule(const DeltaRule& rule, const RecurrentStates& states) {
  const DeltaHeads& heads = rule.heads;
  const std::vector<SequenceState> all = states.sequences();
  std::vector<int64_t> order(all.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t i) { return length_of(all[i]); });
  const auto decoding = std::ranges::find_if(order, [&](int64_t i) { return length_of(all[i]) == 1; });

  PlainDeltaRule plain(heads, rule.qkv, log_decay_of(rule), beta_of(rule));
  for (const std::span<const int64_t> listed :
       {std::span(order.begin(), decoding), std::span(decoding, order.end())}) {
    if (listed.empty()) continue;
    std::vector<SequenceState> sequences;
    sequences.reserve(listed.size());
    for (const int64_t i : listed) sequences.push_back(all[i]);
    const at::Tensor before =
        states.read(listed).unflatten(1, {heads.value_heads, heads.key_dim, heads.value_dim});
    const at::Tensor after = length_of(sequences[0]) == 1 ? plain.run_step(sequences, before)
                                                          : plain.run_chunks(sequences, before);
    states.write(listed, after.flatten(1));
  }
  return plain.result();
}

at::Tensor tuned_delta_rule(const DeltaRule& rule, const std::vector<SequenceState>& sequences) {
  const DeltaHeads heads = rule.heads;
  const at::Tensor qkv = with_contiguous_rows(rule.qkv);
  const at::Tensor log_decay = log_decay_of(rule).contiguous(), beta = beta_of(rule).contiguous();
  const int64_t tokens = qkv.size(0);
  const at::Tensor saved =
      at::empty({tokens / kernels::ChunkedDeltaRule::kSavedEvery, heads.state_size()}, beta.options());
  const auto chunked = [=] {
    return kernels::ChunkedDeltaRule{
        heads, sequences, matrix_of(qkv), matrix_of(log_decay), matrix_of(beta), saved.data_ptr<float>()};
  };
  const at::Tensor out = at::empty({tokens, heads.value_width()}, qkv.options());
  kernels::chunked_delta_rule(chunked(), matrix_of(out));

  return attach_backward(out, {qkv, log_decay, beta}, [=](const at::Tensor& gradient) {
    Tensors results = {at::empty(qkv.sizes(), qkv.options()), at::empty_like(log_decay),
                       at::empty_like(beta)};
    const Tensors parts = results[0].split_with_sizes({2 * heads.key_width(), heads.value_width()}, 1);
    const bool shares_keys = heads.group() > 1;
    const at::Tensor by_value_head =
        shares_keys ? at::empty({tokens, 2 * heads.value_heads * heads.key_dim}, beta.options()) : parts[0];
    const Tensors halves = by_value_head.chunk(2, 1);
    kernels::chunked_delta_rule_backward(
        chunked(), {matrix_of(gradient), matrix_of(halves[0]), matrix_of(halves[1]), matrix_of(parts[1]),
                    matrix_of(results[1]), matrix_of(results[2])});
    if (shares_keys)
      parts[0].copy_(by_value_head.unflatten(1, {-1, heads.group(), heads.key_dim}).sum(2).flatten(1));
    return results;
  });
}

}  // namespace

at::Tensor gated_delta_rule(const DeltaRule& rule, const std::vector<int64_t>& offsets) {
  const std::vector<SequenceState> sequences = sequences_between(offsets);
  return accelerator::has_cpu_kernels(rule.qkv) ? tuned_delta_rule(rule, sequences)
                                                : plain_delta_rule(rule, sequences);
}

at::Tensor gated_delta_rule(const DeltaRule& rule, const RecurrentStates& states) {
  if (!accelerator::has_cpu_kernels(rule.qkv)) return plain_delta_rule(rule, states);
  const at::Tensor qkv = with_contiguous_rows(rule.qkv), a = with_contiguous_rows(rule.a),
                   b = with_contiguous_rows(rule.b);
  at::Tensor out = at::empty({qkv.size(0), rule.heads.value_width()}, qkv.options());
  kernels::recurrent_delta_rule({rule.heads, states.sequences(), matrix_of(qkv), matrix_of(a), matrix_of(b),
                                 rule.a_log.const_data_ptr<float>(), rule.dt_bias.const_data_ptr<float>()},
                                matrix_of(out));
  return out;
}

}  // namespace shoal::ops
