#include "shoal/training/rewards/program.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <utility>

#include "shoal/core/log.h"
#include "shoal/core/shell.h"
#include "shoal/core/stopwatch.h"
#include "shoal/core/strings.h"
#include "shoal/io/text/tokenizer/unicode.h"
#include "shoal/training/rewards/process.h"

namespace shoal::rewards {
namespace {

constexpr size_t kLongestAnswer = 4096;
constexpr int kPollMilliseconds = 50;
constexpr double kLongestPollSeconds = 0.5;
constexpr double kSecondsUntilWarning = 10;
constexpr double kSecondsAfterStopRequest = 1;
constexpr const char* kFlushAdvice =
    "It must read one line at a time, and flush its output after each number";

// ASCII only, so that the program's locale and its idea of a line break do not matter.
std::string line_for(const Sample& sample) {
  Json line = *sample.row;
  line["completion"] = sample.completion;
  line["completion_ids"] = sample.completion_ids;
  return line.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + '\n';
}

std::string quoted_output(std::string_view bytes) { return excerpt(text::replace_invalid_utf8(bytes)); }

class Program {
 public:
  Program(const std::vector<std::string>& words, std::string name, double timeout_seconds,
          std::function<bool()> stop_requested)
      : name_(std::move(name)),
        timeout_seconds_(timeout_seconds),
        stop_requested_(std::move(stop_requested)),
        process_(words, name_) {}

  // Samples are written while answers are read, so neither side waits for the other with a full pipe, and
  // the program may work on several at once.
  std::vector<double> score(std::span<const Sample> samples) {
    std::vector<double> rewards;
    if (samples.empty()) return rewards;
    if (has_answered_) refuse_further_output(samples.front(), /*milliseconds=*/0);
    size_t queued = 0;
    Stopwatch watch;
    double silent_seconds = 0, stopping_seconds = 0;
    while (rewards.size() < samples.size()) {
      if (unsent_.empty() && queued < samples.size()) {
        line_ = line_for(samples[queued++]);
        unsent_ = line_;
      }
      // Once it has ended, all that it wrote is in the pipe.
      const bool has_ended = process_.wait({}).has_value();
      const bool has_read = exchange(has_ended ? 0 : kPollMilliseconds);
      // A longer time means that the run was suspended, and perhaps the program with it.
      const double seconds = std::min(watch.lap(), kLongestPollSeconds);
      silent_seconds += seconds;
      if (stop_requested_ && stop_requested_()) stopping_seconds += seconds;
      while (rewards.size() < samples.size()) {
        const std::optional<double> answer = take_answer(samples[rewards.size()]);
        if (!answer) break;
        rewards.push_back(*answer);
        silent_seconds = 0;
      }
      if (rewards.size() > queued - (unsent_.empty() ? 0 : 1)) {
        give_up(samples[queued - 1], "wrote more lines than it had read; ", kOneLine);
      }
      if (rewards.size() == samples.size()) break;
      const Sample& awaited = samples[rewards.size()];
      if (output_is_closed_ || (has_ended && !has_read)) {
        give_up(awaited, process_.wait(std::chrono::seconds(1)).value_or("closed its standard output"),
                " before it answered. It must go on reading lines until its input ends");
      }
      if (stopping_seconds > kSecondsAfterStopRequest)
        give_up(awaited, "was still at work when the run was stopped");
      check_silence(awaited, silent_seconds);
    }
    // Further lines would mean that the answers belong to other samples. The first step waits for them.
    refuse_further_output(samples.back(), has_answered_ ? 0 : kPollMilliseconds);
    has_answered_ = true;
    return rewards;
  }

 private:
  static constexpr const char* kOneLine = "print one number for each sample, and all else to standard error";

  template <typename... Parts>
  [[noreturn]] void give_up(const Sample& sample, const Parts&... cause) {
    process_.kill();
    throw RewardError(concat(sample.name, ": ", name_, " ", cause...));
  }

  // Waits until a pipe is ready, and moves what it can. Returns whether anything was read.
  bool exchange(int milliseconds) {
    std::array<pollfd, 2> pipes = {pollfd{process_.output(), POLLIN, 0},
                                   pollfd{unsent_.empty() ? -1 : process_.input(), POLLOUT, 0}};
    if (::poll(pipes.data(), pipes.size(), milliseconds) <= 0) return false;
    if (pipes[1].revents != 0) {
      const ssize_t written = ::write(process_.input(), unsent_.data(), unsent_.size());
      if (written > 0) unsent_.remove_prefix(written);
    }
    if (pipes[0].revents == 0) return false;
    std::array<char, kLongestAnswer> buffer{};
    const ssize_t count = ::read(process_.output(), buffer.data(), buffer.size());
    if (count > 0) received_.append(buffer.data(), count);
    output_is_closed_ = count == 0;
    return count > 0;
  }

  std::optional<double> take_answer(const Sample& sample) {
    const size_t end = received_.find('\n');
    if (std::min(end, received_.size()) > kLongestAnswer) {
      give_up(sample, "wrote a line of over ", kLongestAnswer, " bytes, ", quoted_output(received_), "; ",
              kOneLine);
    }
    if (end == std::string::npos) return std::nullopt;
    const std::string_view line = trimmed(std::string_view(received_).substr(0, end));
    const auto number =
        parse_number<double>(line.substr(line.starts_with('+') && !line.starts_with("+-") ? 1 : 0));
    if (!number || !std::isfinite(*number)) {
      give_up(sample, "wrote ", quoted_output(line), ", which is not a finite number; ", kOneLine);
    }
    received_.erase(0, end + 1);
    return number;
  }

  void check_silence(const Sample& awaited, double seconds) {
    if (seconds > timeout_seconds_) {
      give_up(awaited, "gave no answer in ", timeout_seconds_, " seconds",
              received_.empty() ? "" : concat(", only ", quoted_output(received_), " with no line break"),
              ". ", kFlushAdvice, ". If it needs more time, raise --reward-timeout");
    }
    if (seconds > kSecondsUntilWarning && !has_answered_ && !std::exchange(has_warned_, true)) {
      log_warning(name_, " has not answered for ", kSecondsUntilWarning, " seconds. ", kFlushAdvice);
    }
  }

  void refuse_further_output(const Sample& sample, int milliseconds) {
    if (received_.empty()) exchange(milliseconds);
    if (received_.empty()) return;
    give_up(sample, "wrote more lines than it had read, such as ",
            quoted_output(std::string_view(received_).substr(0, received_.find('\n'))), "; ", kOneLine);
  }

  std::string name_;
  double timeout_seconds_;
  std::function<bool()> stop_requested_;
  Process process_;
  std::string line_;
  std::string_view unsent_;  // The end of line_.
  std::string received_;
  bool output_is_closed_ = false;
  bool has_answered_ = false;  // It has scored a whole batch.
  bool has_warned_ = false;
};

}  // namespace

Reward program_reward(const std::string& command, double timeout_seconds,
                      std::function<bool()> stop_requested) {
  const std::vector<std::string> words = shell_words(command, "--reward");
  require(!words.empty(), "--reward is empty; name a program, as in --reward 'python3 score.py'");
  const auto program = std::make_shared<Program>(words, concat("the reward program ", quoted_output(command)),
                                                 timeout_seconds, std::move(stop_requested));
  return [program](std::span<const Sample> samples) { return program->score(samples); };
}

}  // namespace shoal::rewards
