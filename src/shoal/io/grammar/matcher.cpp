#include "shoal/io/grammar/matcher.h"

#include <algorithm>

#include "shoal/core/error.h"
#include "shoal/io/grammar/budget.h"

namespace shoal::grammar {
namespace {

// Matching runs between two forward passes, so every other request waits for it. A token of JSON takes a few
// thousand steps. Each token adds to an allowance, so that a single costly one is not the end of a reply.
constexpr int64_t kStepsForEachToken = 3'000'000, kLargestAllowance = 20'000'000;

// The parser keeps its states until the reply ends. Usually, a token adds a few dozen of 40 bytes each.
constexpr int64_t kBytesForEachToken = 16 << 10, kMoreBytes = 32 << 20;

}  // namespace

Matcher::Matcher(const Grammar& grammar, std::vector<int64_t> end_tokens)
    : end_tokens_(std::move(end_tokens)), allowance_(kLargestAllowance) {
  attempt([&] {
    parser_.emplace(grammar);
    find_allowed();
  });
}

void Matcher::attempt(const std::function<void()>& work) {
  try {
    Budget budget(allowance_);
    work();
    allowance_ = budget.settle();
    const int64_t most_bytes = kMoreBytes + kBytesForEachToken * std::ssize(tokens_);
    if (allowance_ < 0 || parser_->memory() > most_bytes) throw OverBudget();
  } catch (const OverBudget&) {
    parser_.reset();
    mask_.assign(mask_.size(), 0);
    is_complete_ = false;
  }
}

void Matcher::find_allowed() {
  parser_->fill(mask_);
  is_complete_ = parser_->is_complete();
  for (const int64_t token : end_tokens_) {
    const uint32_t bit = 1U << (token % 32);
    mask_[token / 32] = is_complete_ ? mask_[token / 32] | bit : mask_[token / 32] & ~bit;
  }
}

void Matcher::accept(int32_t token) {
  allowance_ = std::min(allowance_ + kStepsForEachToken, kLargestAllowance);
  attempt([&] {
    ensure(parser_->accept(token), "the grammar refused the token ", token, " that it had allowed");
    tokens_.push_back(token);
    find_allowed();
  });
}

bool Matcher::allows_any() const {
  return std::ranges::any_of(mask_, [](uint32_t word) { return word != 0; });
}

bool Matcher::is_complete_before(std::string_view ending, const text::Tokenizer& tokenizer) {
  std::string bytes;  // Of the last `count` tokens.
  size_t count = 0;
  while (bytes.size() < ending.size() && count < tokens_.size()) {
    bytes.insert(0, tokenizer.bytes_of(tokens_[tokens_.size() - ++count]));
  }
  if (!parser_ || !bytes.ends_with(ending)) return false;
  bytes.resize(bytes.size() - ending.size());
  bool is_complete = false;
  attempt([&] {
    parser_->roll_back(static_cast<int>(count));
    if (parser_->accept(bytes)) {
      is_complete = parser_->is_complete();
      parser_->roll_back(1);
    }
    for (const int32_t token : std::span(tokens_).last(count)) parser_->accept(token);
  });
  return is_complete;
}

}  // namespace shoal::grammar
