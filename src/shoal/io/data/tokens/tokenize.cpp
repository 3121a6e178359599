#include "shoal/io/data/tokens/tokenize.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "shoal/core/log.h"
#include "shoal/core/parallel.h"
#include "shoal/core/progress.h"
#include "shoal/core/strings.h"
#include "shoal/io/data/rows.h"
#include "shoal/io/data/tokens/cache_key.h"

namespace shoal::data {
namespace {

constexpr int64_t kTaskBytes = 64 << 10;

// A round has this many tasks for each thread, so that few threads idle at its end. Long documents, which
// are a task each, stop at the limit in bytes instead.
constexpr int64_t kTasksPerThread = 16;
constexpr int64_t kMaxRoundBytes = 32 << 20;

// Rows [begin, end) of a batch, and their tokens.
struct TokenizeTask {
  std::shared_ptr<const RowBatch> batch;
  int64_t data_file;
  int64_t begin, end;
  TokenBlock tokens;
  uint32_t columns = 0;  // The union of the rows' Example::columns.
};

// The rows that are tokenized at the same time.
struct Round {
  std::vector<TokenizeTask> tasks;
  int64_t bytes_read = 0;      // Of all files, up to its end.
  std::exception_ptr failure;  // Of the reader. It waits, since a bad row before it must be reported first.
};

// Reads the data files, one after the other, in rounds.
class RoundReader {
 public:
  explicit RoundReader(const DataOptions& options) : options_(options) {}

  // Has neither a task nor a failure after the last file.
  Round next() {
    Round round;
    try {
      int64_t bytes = 0;
      while (std::ssize(round.tasks) < most_tasks_ && bytes < kMaxRoundBytes) {
        const std::shared_ptr<const RowBatch> batch = next_batch();
        if (!batch) break;
        bytes += batch->bytes();
        const int64_t rows = ceil_div(batch->size(), 1 + batch->bytes() / kTaskBytes);
        for (int64_t begin = 0; begin < batch->size(); begin += rows) {
          round.tasks.push_back({batch, data_file_, begin, std::min(batch->size(), begin + rows)});
        }
      }
    } catch (...) {
      round.failure = std::current_exception();
      data_file_ = std::ssize(options_.files);
    }
    round.bytes_read = earlier_bytes_ + (source_ ? source_->bytes_read() : 0);
    return round;
  }

  const ReaderNotices& notices() const { return notices_; }

 private:
  std::unique_ptr<RowBatch> next_batch() {
    for (; data_file_ < std::ssize(options_.files); ++data_file_) {
      if (!source_)
        source_ = open_rows(options_.files[data_file_], {options_.columns, options_.ignored_fields});
      if (std::unique_ptr<RowBatch> batch = source_->next()) return batch;
      if (const auto& notice = source_->notice()) notices_[data_file_] = *notice;
      earlier_bytes_ += std::exchange(source_, nullptr)->bytes_read();
    }
    return nullptr;
  }

  const DataOptions& options_;
  const int64_t most_tasks_ = kTasksPerThread * thread_count();
  int64_t data_file_ = 0;
  int64_t earlier_bytes_ = 0;
  std::unique_ptr<RowSource> source_;
  ReaderNotices notices_;
};

// A document has no prompt, so it can be split anywhere for training.
bool is_document(const Example& example) {
  if (const auto* plain = std::get_if<PlainText>(&example.content)) return plain->prompt_bytes == 0;
  const auto* ids = std::get_if<Sample>(&example.content);
  return ids != nullptr && supervised_tokens(*ids) == std::ssize(ids->ids) - 1;
}

bool has_equal_replies(const Encoded& pair) {
  const auto replies = std::span(pair.sample.ids).last(supervised_tokens(pair.sample));
  return std::ranges::equal(replies.first(pair.first_completion_tokens),
                            replies.subspan(pair.first_completion_tokens));
}

RowFacts facts_of(const Example& example, const Encoded& encoded, RowPosition position, int flags) {
  flags |= (encoded.never_ends ? RowFacts::NeverEnds : 0) |
           (encoded.lacks_earlier_reasoning ? RowFacts::LacksEarlierReasoning : 0);
  return {.line = static_cast<uint32_t>(position.line),
          .row = static_cast<uint32_t>(position.row),
          .end_token = encoded.end_token.value_or(kIgnoredLabel),
          .format = static_cast<uint16_t>(example.format),
          .flags = static_cast<uint16_t>(flags)};
}

class RowTokenizer {
 public:
  RowTokenizer(const DataOptions& options, const Encoder& encoder) : options_(options), encoder_(encoder) {}

  // While the threads tokenize one round, one of them reads the next and another writes the one before.
  void run(RoundReader& reader, TokenWriter& writer, Progress& progress) const {
    uint32_t used_columns = 0;
    Round finished;
    Round current = reader.next();
    while (!finished.tasks.empty() || !current.tasks.empty() || current.failure) {
      Round upcoming;
      parallel_for(2 + std::ssize(current.tasks), [&](int64_t index) {
        if (index == 0) {
          upcoming = reader.next();
        } else if (index == 1) {
          for (TokenizeTask& task : finished.tasks) {
            used_columns |= task.columns;
            writer.add(task.data_file, std::move(task.tokens));
          }
        } else {
          tokenize(current.tasks[index - 2]);
        }
      });
      if (current.failure) std::rethrow_exception(current.failure);
      progress.update(current.bytes_read);
      finished = std::exchange(current, std::move(upcoming));
    }
    formats_.require_all_used(used_columns);
  }

 private:
  void tokenize(TokenizeTask& task) const {
    const std::shared_ptr<const RowBatch> batch = std::move(task.batch);
    for (int64_t row = task.begin; row < task.end; ++row) {
      batch->with_row(row, [&](Json json) {
        const Example example = formats_.read(std::move(json));
        task.columns |= example.columns;
        add_row(example, batch->position(row), task.tokens);
      });
    }
  }

  void add_row(const Example& example, RowPosition position, TokenBlock& block) const {
    if (options_.objective != ObjectiveKind::Sft) return add_prompted(example, position, block);
    const Encoded encoded = encoder_.encode(example, options_.train_on);
    const bool is_text = !std::holds_alternative<Sample>(example.content);
    check_vocabulary(encoded.sample, is_text);
    const int flags = (is_text ? RowFacts::IsText : 0) | (is_document(example) ? RowFacts::IsDocument : 0);
    block.add(encoded.sample, facts_of(example, encoded, position, flags));
  }

  void add_prompted(const Example& example, RowPosition position, TokenBlock& block) const {
    const auto& prompted = std::get<Prompted>(example.content);
    const auto add = [&](std::span<const TextOrChat> sequences, bool desirable) {
      const Encoded encoded = encoder_.encode(prompted.prompt, sequences);
      check_vocabulary(encoded.sample, /*is_text=*/true);
      const int flags =
          RowFacts::IsText | (desirable ? RowFacts::IsDesirable : 0) |
          (sequences.size() == 2 && has_equal_replies(encoded) ? RowFacts::HasEqualReplies : 0) |
          (sequences.size() < prompted.sequences.size() ? RowFacts::IsHalfOfPair : 0);
      block.add(encoded.sample, facts_of(example, encoded, position, flags), encoded.first_completion_tokens,
                prompted.fields);
    };
    if (options_.objective != ObjectiveKind::Kto) return add(prompted.sequences, /*desirable=*/false);
    // A pair has no label, and gives a desirable row and then an undesirable one.
    for (size_t index = 0; index < prompted.sequences.size(); ++index) {
      add({&prompted.sequences[index], 1}, prompted.desirable.value_or(index == 0));
    }
  }

  void check_vocabulary(const Sample& sample, bool is_text) const {
    const int64_t size = options_.vocabulary_size;
    const auto is_outside = [&](int32_t id) { return id < 0 || id >= size; };
    if (const auto id = std::ranges::find_if(sample.ids, is_outside); id != sample.ids.end()) {
      if (!is_text) require_in_vocabulary(*id, size, "token id");
      reject("the token ", encoder_.describe_token(*id), " is outside the model's vocabulary, 0 to ",
             size - 1, "; resize the model's embeddings to fit its tokenizer");
    }
    for (const int32_t label : sample.labels) {
      if (is_outside(label) && label != kIgnoredLabel) require_in_vocabulary(label, size, "label");
    }
  }

  const DataOptions& options_;
  const Encoder& encoder_;
  const RowFormats formats_{options_.columns, options_.ignored_fields, options_.objective};
};

// Returns 0 if a file has no size, as with a pipe. A missing file is reported now, and not after the others.
int64_t total_bytes(const std::vector<fs::path>& files) {
  int64_t bytes = 0;
  bool is_known = true;
  for (const fs::path& path : files) {
    std::error_code error;
    if (path != "-" && !fs::exists(path, error)) open_rows(path);  // It throws the usual error.
    bytes += static_cast<int64_t>(fs::file_size(path, error));
    is_known = is_known && !error;
  }
  return is_known ? bytes : 0;
}

}  // namespace

std::shared_ptr<const TokenFile> find_or_tokenize(const DataOptions& options, const Encoder& encoder,
                                                  std::time_t started, const TokenCache& cache) {
  const RowTokenizer tokenizer(options, encoder);
  const int64_t bytes = total_bytes(options.files);
  std::optional<CacheKey> key = cache_key(options, encoder, started);
  if (auto found = key ? cache.find(key->value) : nullptr) {
    for (const auto& [file, notice] : found->notices()) notice.log(options.files.at(file));
    return found;
  }

  UnnamedFile file = cache.create();
  RoundReader reader(options);
  TokenWriter writer(file);
  {
    const size_t count = options.files.size();
    Progress progress(concat("tokenizing ", count == 1 ? name_of(options.files[0]) : concat(count, " files")),
                      0, bytes);
    tokenizer.run(reader, writer, progress);
  }
  // The tokens are cached only if nothing that the key covers has changed meanwhile.
  const std::optional<CacheKey> later = key ? cache_key(options, encoder, std::time(nullptr)) : std::nullopt;
  const bool same_files =
      later && later->files_checksum == key->files_checksum && later->change_times == key->change_times;
  if (key && !same_files) {
    log_warning("the data changed while it was read, so this run may have old rows and new ones");
  }
  writer.finish(later && later == key ? key->value : 0,
                same_files ? std::optional(key->files_checksum) : std::nullopt, reader.notices());
  return cache.add(file);
}

}  // namespace shoal::data
