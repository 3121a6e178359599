#include "shoal/inference/prompt_lookup.h"

#include <algorithm>
#include <bit>

#include "shoal/core/random.h"

namespace shoal::inference {
namespace {

constexpr size_t kLongestNgram = 8;

// An edit changes a few tokens of a passage and then goes on copying it. So after a match of kCopyingLength,
// matches within kLongestEdit tokens of its end count as kResumeBonus tokens longer.
constexpr int64_t kCopyingLength = 4;
constexpr int64_t kLongestEdit = 16;
constexpr int64_t kResumeBonus = 2;

// Visits the hashes of the last 1, 2, 4 and 8 tokens.
void for_each_ngram(std::span<const int32_t> tokens, const auto& visit) {
  RandomKey hash(0);
  for (size_t length = 1; length <= std::min(tokens.size(), kLongestNgram); ++length) {
    hash = hash.with(tokens[tokens.size() - length]);
    if (std::has_single_bit(length)) visit(hash.state());
  }
}

// How many tokens before position `next` equal the last ones.
int64_t matching_length(std::span<const int32_t> tokens, int64_t next) {
  const int64_t most = std::min(next, PromptLookup::kLongestMatch);
  int64_t length = 0;
  while (length < most && tokens[next - 1 - length] == tokens[tokens.size() - 1 - length]) ++length;
  return length;
}

}  // namespace

PromptLookup::PromptLookup(std::span<const int32_t> tokens, int64_t most_indexed)
    : size_(std::ssize(tokens)) {
  for (int64_t next = std::max<int64_t>(size_ - most_indexed, 1); next < size_; ++next)
    index(tokens.first(next));
  improve_match(tokens);
}

void PromptLookup::index(std::span<const int32_t> tokens) {
  for_each_ngram(tokens, [&](uint64_t hash) { positions_[hash] = std::ssize(tokens); });
}

void PromptLookup::advance(std::span<const int32_t> tokens) {
  index(tokens.first(size_));
  if (match_.length > 0 && tokens[match_.next] == tokens[size_]) {
    match_ = {match_.next + 1, std::min(match_.length + 1, kLongestMatch)};
  } else if (match_.length >= kCopyingLength) {
    left_at_ = match_.next;
    resumes_until_ = size_ + kLongestEdit;
    match_ = {left_at_ + 1, 1};  // Perhaps one token has been replaced.
  } else {
    match_ = {};
  }
  improve_match(tokens.first(++size_));
}

void PromptLookup::improve_match(std::span<const int32_t> tokens) {
  const auto consider = [&](int64_t next, int64_t bonus) {
    const int64_t found = matching_length(tokens, next), length = std::min(found + bonus, kLongestMatch);
    if (found > 0 && length > match_.length) match_ = {next, length};
  };
  if (size_ <= resumes_until_) {
    for (int64_t next = left_at_ + 1; next < std::min(left_at_ + kLongestEdit, size_); ++next) {
      consider(next, kResumeBonus);
    }
  }
  for_each_ngram(tokens, [&](uint64_t hash) {
    if (const auto entry = positions_.find(hash); entry != positions_.end()) consider(entry->second, 0);
  });
}

std::vector<int32_t> PromptLookup::predict(std::span<const int32_t> tokens, int64_t count) const {
  std::vector<int32_t> predicted(match_.length > 0 ? count : 0);
  // A match that runs into the end of the sequence repeats itself.
  for (int64_t i = 0; i < std::ssize(predicted); ++i) {
    predicted[i] = tokens[match_.next + i % (size_ - match_.next)];
  }
  return predicted;
}

}  // namespace shoal::inference
