#include "shoal/io/data/dataset.h"

#include <algorithm>
#include <array>
#include <span>
#include <string>
#include <utility>

#include "shoal/core/error.h"
#include "shoal/core/strings.h"
#include "shoal/io/data/encoder.h"
#include "shoal/io/data/order.h"
#include "shoal/io/data/preview.h"
#include "shoal/io/data/rows.h"
#include "shoal/io/data/sample.h"
#include "shoal/io/data/scan.h"
#include "shoal/io/data/tokens/sharing.h"
#include "shoal/io/data/tokens/tokenize.h"
#include "shoal/io/text/tokenizer.h"

namespace shoal::data {
namespace {

// A folder may have thousands.
std::string name_files(const std::vector<fs::path>& files) {
  return files.size() <= 3 ? join(files) : concat(files.front(), " and ", files.size() - 1, " more files");
}

void check_options(const DataOptions& options) {
  require(!options.files.empty(), "there is no data; name a file with --data");
  require(options.seq_len >= 2, "--seq-len is ", options.seq_len, ", but it takes 2 tokens to predict one");
  if (options.objective == ObjectiveKind::Sft) return;
  const std::string flag = concat("--objective ", name_of(options.objective));
  require(options.train_on == TrainOn::Responses, flag, " trains on whole replies; drop --train-on");
  if (options.objective != ObjectiveKind::Grpo) {
    require(options.long_rows != LongRows::Split, flag,
            " scores a reply as a whole, so it cannot be split; choose --long-rows drop or truncate");
    return;
  }
  require(options.long_rows.value_or(LongRows::Drop) == LongRows::Drop, flag,
          " samples from whole prompts, so they cannot be cut; choose --long-rows drop");
  require(most_tokens(options) > 0, "--max-new-tokens is ", options.max_new_tokens,
          ", which leaves no room for a prompt in a row of ", options.seq_len,
          " tokens; lower it, or raise --seq-len as far as the model allows");
}

Sample joined(const std::vector<int32_t>& prompt, const std::vector<int32_t>& completion) {
  Sample sample{prompt, std::vector(prompt.size(), kIgnoredLabel)};
  sample.ids.insert(sample.ids.end(), completion.begin(), completion.end());
  sample.labels.insert(sample.labels.end(), completion.begin(), completion.end());
  return sample;
}

}  // namespace

struct Dataset::State {
  State(DataOptions given, const Ranks& ranks) : options(std::move(given)) {
    check_options(options);
    const TokenCache cache(options.cache_folder.value_or(TokenCache::usual_folder()), options.adds_to_cache);
    tokens = share_tokens(ranks, cache, [&] { return find_or_tokenize(options, encoder, started, cache); });
    require(tokens->rows() > 0, "there are no rows in ", name_files(options.files));
    std::vector<bool> is_held_out;
    if (options.eval_split) is_held_out = split_for_evaluation(tokens->rows(), *options.eval_split);
    scan_rows(*tokens, options, [&](int64_t row, const RowStats& stats) {
      (options.eval_split && is_held_out[row] ? held_out : kept).add(row, stats);
    });
  }

  Window window_at(DatasetStats::Place place) const {
    return window_of(tokens->entry(place.stored_row).tokens, place.window.value_or(0), options.seq_len);
  }

  // The prompt and the two completions of a row, after truncation.
  std::array<std::vector<int32_t>, 3> parts(int64_t stored_row, ObjectiveKind expected) const {
    ensure(options.objective == expected, "the rows were read for ", name_of(options.objective));
    const PartLengths whole = tokens->lengths(stored_row), cut = truncated(whole, most_tokens(options));
    const auto ids = [&](int64_t begin, int64_t count) {
      return tokens->sample(stored_row, {begin, begin + count}).ids;
    };
    return {ids(0, cut.prompt), ids(whole.prompt, cut.completions[0]),
            ids(whole.prompt + whole.completions[0], cut.completions[1])};
  }

  bool has_terms(const DatasetStats& part) const {
    return (options.objective == ObjectiveKind::Grpo ? part.rows : part.supervised_tokens) > 0;
  }

  std::string location(int64_t stored_row) const {
    const RowFacts facts = tokens->facts(stored_row);
    return location_of(options.files.at(tokens->data_file_of(stored_row)), {facts.line, facts.row});
  }

  DataOptions options;
  std::time_t started = std::time(nullptr);
  Encoder encoder{options.model_folder, options.chat_template};
  std::shared_ptr<const TokenFile> tokens;
  DatasetStats kept, held_out;
};

Dataset::Dataset(DataOptions options, const Ranks& ranks) {
  const auto state = std::make_shared<State>(std::move(options), ranks);
  state_ = state;
  part_ = &state->kept;
  require(state->has_terms(*part_), "no token of ", name_files(state->options.files), " would be trained (",
          summary(), "); ",
          part_->truncated_rows + part_->dropped_long_rows > 0
              ? "raise --seq-len so that the answers fit"
              : "rows need an assistant turn, or a label after the first that is not -100");
}

Dataset Dataset::held_out() const {
  Dataset rows = *this;
  rows.part_ = &state_->held_out;
  require(state_->has_terms(*rows.part_), "the rows that --eval-split holds out have no token to evaluate (",
          rows.summary(), "); raise it");
  return rows;
}

int64_t Dataset::size() const { return part_->rows; }

const DataCounts& Dataset::counts() const { return *part_; }

ObjectiveKind Dataset::objective() const { return state_->options.objective; }

int64_t Dataset::tokens(int64_t row) const {
  if (objective() != ObjectiveKind::Sft) return lengths(row).tokens();
  const auto [begin, end] = state_->window_at(part_->place_of(row));
  return end - begin;
}

int64_t Dataset::supervised_tokens(int64_t row) const {
  if (objective() != ObjectiveKind::Sft) return lengths(row).completion_tokens();
  const DatasetStats::Place place = part_->place_of(row);
  return supervised_tokens_in(*state_->tokens, place.stored_row, state_->window_at(place));
}

int64_t Dataset::longest_row() const { return part_->longest_window; }

double Dataset::mean_row() const { return static_cast<double>(part_->tokens) / static_cast<double>(size()); }

void Dataset::require_whole_replies() const {
  const auto [count, first] = part_->losing_labels;
  if (count == 0) return;
  const DataOptions& options = state_->options;
  require(
      objective() != ObjectiveKind::Grpo, state_->location(first), ": the prompt is longer than ",
      most_tokens(options), " tokens, so it leaves no room for --max-new-tokens ", options.max_new_tokens,
      " in a row of ", options.seq_len, " (", counted(count, "such row"), "; the longest has ",
      part_->longest_row,
      "). Raise --seq-len as far as the model allows, lower --max-new-tokens, or choose --long-rows drop");
  reject(state_->location(first), ": the row is longer than ", options.seq_len,
         " tokens, so all or part of its reply would be cut off (", counted(count, "such row"),
         "; the longest has ", part_->longest_row,
         "). Raise --seq-len as far as the model allows, or choose --long-rows drop",
         objective() == ObjectiveKind::Sft ? ", split" : "", " or truncate");
}

std::optional<std::string> Dataset::never_ending_replies() const {
  const auto [count, first] = part_->never_ending;
  if (count == 0) return std::nullopt;
  constexpr size_t kShownTokens = 12;
  std::vector<int32_t> trained =
      state_->tokens->sample(first, {0, state_->tokens->entry(first).tokens}).labels;
  std::erase(trained, kIgnoredLabel);
  const auto ending = std::span(trained).last(std::min(kShownTokens, trained.size()));
  return concat(
      state_->location(first), ": the trained text ends with ",
      Json(state_->encoder.tokenizer().decode(ending)),
      ", which is plain text to this tokenizer and not an end token, so the model would never stop (",
      counted(count, "such row"),
      "). Give --chat-template a template that ends each reply with {{ eos_token }}, inside its "
      "generation block if it has one");
}

std::vector<int32_t> Dataset::end_tokens() const {
  std::vector<int32_t> tokens;
  tokens.reserve(part_->text_rows_by_end_token.size());
  for (const auto& [token, rows] : part_->text_rows_by_end_token) tokens.push_back(token);
  return tokens;
}

std::optional<int32_t> Dataset::usual_last_id() const {
  for (const auto& [token, rows] : part_->id_rows_by_end_token) {
    if (2 * rows > part_->stored_rows) return token;
  }
  return std::nullopt;
}

std::string Dataset::describe_token(int32_t id) const { return state_->encoder.describe_token(id); }

Sample Dataset::sample(int64_t row) const {
  const DatasetStats::Place place = part_->place_of(row);
  return state_->tokens->sample(place.stored_row, state_->window_at(place));
}

PreferencePair Dataset::pair(int64_t row) const {
  auto [prompt, chosen, rejected] = state_->parts(part_->place_of(row).stored_row, ObjectiveKind::Dpo);
  return {std::move(prompt), std::move(chosen), std::move(rejected)};
}

LabelledCompletion Dataset::labelled(int64_t row) const {
  const int64_t stored_row = part_->place_of(row).stored_row;
  auto parts = state_->parts(stored_row, ObjectiveKind::Kto);
  const RowFacts facts = state_->tokens->facts(stored_row);
  return {std::move(parts[0]), std::move(parts[1]), facts.has(RowFacts::IsDesirable),
          facts.has(RowFacts::IsHalfOfPair)};
}

PromptRow Dataset::prompt(int64_t row) const {
  const int64_t stored_row = part_->place_of(row).stored_row;
  return {std::move(state_->parts(stored_row, ObjectiveKind::Grpo)[0]),
          parse_loose_json(state_->tokens->fields(stored_row), "a row's fields")};
}

PartLengths Dataset::lengths(int64_t row) const {
  ensure(objective() != ObjectiveKind::Sft, "a row of SFT has no parts");
  return truncated(state_->tokens->lengths(part_->place_of(row).stored_row), most_tokens(state_->options));
}

std::string Dataset::location(int64_t row) const { return state_->location(part_->place_of(row).stored_row); }

std::string Dataset::summary() const { return part_->summary(state_->options); }

std::string Dataset::preview(int64_t row, bool colour) const {
  const DatasetStats::Place place = part_->place_of(row);
  const int64_t kept = tokens(row);
  const int64_t uncut = place.window ? kept : state_->tokens->entry(place.stored_row).tokens;
  const bool has_tokenizer = fs::exists(state_->options.model_folder / "tokenizer.json");
  const auto show = [&](const Sample& shown) {
    return '\n' + mark_trained_tokens(shown, has_tokenizer ? &state_->encoder.tokenizer() : nullptr, colour);
  };
  std::string heading = concat(location(row), place.window ? concat(", part ", *place.window + 1) : "", ": ",
                               counted(kept, "token"), uncut > kept ? concat(" (cut from ", uncut, ")") : "");
  if (objective() == ObjectiveKind::Grpo) {
    const auto [ids, fields] = prompt(row);
    return concat(heading, show(joined(ids, {})), "\n-- for the rewards\n", printable(fields.dump()));
  }
  heading += concat(", ", supervised_tokens(row), " trained");
  if (objective() == ObjectiveKind::Dpo) {
    const auto [ids, chosen, rejected] = pair(row);
    return concat(heading, "\n-- chosen", show(joined(ids, chosen)), "\n-- rejected",
                  show(joined(ids, rejected)));
  }
  if (objective() == ObjectiveKind::Kto) {
    const LabelledCompletion shown = labelled(row);
    return concat(heading, shown.desirable ? ", desirable" : ", undesirable",
                  show(joined(shown.prompt, shown.completion)));
  }
  return heading + show(sample(row));
}

uint64_t Dataset::fingerprint() const { return part_->hash.bits(0); }

uint64_t Dataset::files_checksum() const { return state_->tokens->footer().files_checksum; }

std::string Dataset::truncated_identity() const {
  RandomKey hash(0);
  for (int64_t row = 0; row < size(); ++row) {
    if (part_->place_of(row).window.value_or(0) == 0) hash = hash.with(hash_of(sample(row)));
  }
  return concat(part_->stored_rows, " rows, ", std::hex, hash.bits(0));
}

}  // namespace shoal::data
