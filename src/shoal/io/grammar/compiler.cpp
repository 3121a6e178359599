#include "shoal/io/grammar/compiler.h"

#include <algorithm>
#include <condition_variable>
#include <list>
#include <mutex>
#include <set>

#include "shoal/core/strings.h"
#include "shoal/io/grammar/budget.h"
#include "shoal/io/grammar/matcher.h"
#include "shoal/io/grammar/translation.h"

namespace shoal::grammar {
namespace {

// A core takes about 100 million steps a second. The first two limits bound the memory as well as the time,
// since those stages allocate as they go.
constexpr int64_t kMostStepsToTranslate = 30'000'000;
constexpr int64_t kMostStepsForAutomata = 30'000'000;
constexpr int64_t kMostStepsForMasks = 200'000'000, kMoreStepsForEachToken = 10'000;

constexpr int64_t kMostCachedBytes = 64 << 20;
constexpr size_t kMostCachedGrammars = 128;

constexpr std::chrono::milliseconds kPollInterval(20);

std::string first_name_in(const Format& format) {
  std::string name = format.name;
  for (auto part = format.parts.begin(); name.empty() && part != format.parts.end(); ++part) {
    name = first_name_in(*part);
  }
  return name;
}

std::shared_ptr<const Vocabulary> vocabulary_of(const text::Tokenizer& tokenizer, int64_t size) {
  std::vector<std::string> tokens(size);  // The logits may be padded beyond the tokenizer's ids.
  for (int32_t id = 0; id < size; ++id) {
    if (tokenizer.has_token(id))
      tokens[id] = tokenizer.is_control(id) ? kControlBytes : tokenizer.bytes_of(id);
  }
  return index_vocabulary(tokens);
}

GrammarPtr compile_rules(const std::string& rules, const Vocabulary& vocabulary, int64_t vocabulary_size,
                         const std::function<void()>& poll) {
  {
    // The masks' larger budget would let this stage fill the memory, so it is first tried alone.
    Budget budget(kMostStepsForAutomata, &poll);
    build_automata(rules);
  }
  Budget budget(kMostStepsForMasks + kMoreStepsForEachToken * vocabulary_size, &poll);
  return compute_masks(rules, vocabulary);
}

// The grammars that were used last, by a key that holds their rules.
class GrammarCache {
 public:
  // Of threads that ask for the same key at once, one calls `make` and the others wait for it.
  GrammarPtr get(const std::string& key, const std::function<GrammarPtr()>& make,
                 const std::function<void()>& poll) {
    std::unique_lock lock(mutex_);
    while (in_progress_.contains(key)) {
      finished_.wait_for(lock, kPollInterval);
      lock.unlock();
      if (poll) poll();
      lock.lock();
    }
    if (const auto found = std::ranges::find(entries_, key, &Entry::key); found != entries_.end()) {
      entries_.splice(entries_.begin(), entries_, found);
      return found->grammar;
    }
    in_progress_.insert(key);
    lock.unlock();
    GrammarPtr grammar;
    try {
      grammar = make();
    } catch (...) {
      finish(key, nullptr);
      throw;
    }
    finish(key, grammar);
    return grammar;
  }

 private:
  struct Entry {
    std::string key;
    GrammarPtr grammar;
    int64_t bytes;
  };

  void finish(const std::string& key, const GrammarPtr& grammar) {
    const int64_t bytes = grammar ? memory_of(*grammar) + std::ssize(key) : 0;
    const std::lock_guard lock(mutex_);
    in_progress_.erase(key);
    finished_.notify_all();
    if (!grammar) return;
    entries_.push_front({key, grammar, bytes});
    bytes_ += bytes;
    while (entries_.size() > 1 && (bytes_ > kMostCachedBytes || entries_.size() > kMostCachedGrammars)) {
      bytes_ -= entries_.back().bytes;
      entries_.pop_back();
    }
  }

  std::mutex mutex_;
  std::condition_variable finished_;
  std::set<std::string> in_progress_;
  std::list<Entry> entries_;  // The latest first.
  int64_t bytes_ = 0;
};

}  // namespace

struct Compiler::State {
  std::optional<text::Tokenizer> tokenizer;
  int64_t vocabulary_size;
  std::once_flag indexing;
  std::shared_ptr<const Vocabulary> vocabulary;
  GrammarCache cache;
};

Compiler::Compiler(std::optional<text::Tokenizer> tokenizer, int64_t vocabulary_size)
    : state_(new State{.tokenizer = std::move(tokenizer), .vocabulary_size = vocabulary_size}) {}

GrammarPtr Compiler::compile(const Format& format, const std::function<void()>& poll,
                             std::string_view cache_salt) const {
  State& state = *state_;
  std::string name = first_name_in(format);
  if (name.empty()) name = "the format";
  require(state.tokenizer.has_value(), name,
          " needs a tokenizer, and the model has none that Shoal can read");
  try {
    std::string rules;
    {
      Budget budget(kMostStepsToTranslate, &poll);
      rules = to_rules(format, *state.tokenizer, state.vocabulary_size);
    }
    std::call_once(state.indexing,
                   [&] { state.vocabulary = vocabulary_of(*state.tokenizer, state.vocabulary_size); });
    const auto make = [&] {
      GrammarPtr grammar;
      try {
        grammar = compile_rules(rules, *state.vocabulary, state.vocabulary_size, poll);
      } catch (const InputError& error) {
        // Before its reason, xgrammar may quote a whole rule that the user did not write.
        const std::string_view message = error.what();
        reject(name, ": ", trimmed(message.substr(message.rfind(": ") + 1)));
      }
      const Matcher start(*grammar, {});
      require(start.allows_any() || start.is_complete(), name,
              ": no text matches it, or it is too ambiguous to follow");
      return grammar;
    };
    return state.cache.get(concat(cache_salt.size(), ':', cache_salt, rules), make, poll);
  } catch (const OverBudget&) {
    reject(name, ": it is too complex to compile; use fewer alternatives, less nesting or smaller counts");
  }
}

}  // namespace shoal::grammar
