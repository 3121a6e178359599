#include "shoal/frontends/cli/reply_printer.h"

#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <csignal>
#include <utility>

#include "shoal/core/error.h"
#include "shoal/frontends/launch/signals.h"

namespace shoal::cli {

ReplyPrinter::ReplyPrinter(Form form) : form_(form) { std::signal(SIGPIPE, SIG_IGN); }

void ReplyPrinter::expect(inference::RequestId request, const inference::Request& asked) {
  Json extras = Json::object();
  if (asked.options.top_logprobs) extras["top_logprobs"] = Json::array();
  if (asked.options.prompt_logprobs.value_or(false)) extras["prompt_logprobs"] = Json::array({nullptr});
  pending_[request] = {.prompt_length = std::ssize(asked.prompt), .extras = std::move(extras)};
}

// The output is ASCII, because many readers also split lines at characters such as U+2028.
std::string ReplyPrinter::json_of(const Pending& reply) {
  Json line{{"generated_text", reply.text},
            {"prompt_length", reply.prompt_length},
            {"generated_length", reply.tokens.size()},
            {"finish_reason", name_of(*reply.finish)},
            {"token_ids", reply.tokens},
            {"logprobs", reply.logprobs}};
  line.update(reply.extras);
  return line.dump(-1, ' ', /*ensure_ascii=*/true);
}

void ReplyPrinter::print(const inference::Event& event) {
  if (event.failure) fail(*event.failure);
  const inference::Output& output = event.output;
  Pending& reply = pending_.at(event.request);
  reply.text += form_ == Form::Ids ? concat(reply.tokens.empty() ? "" : " ", output.token) : output.text;
  reply.tokens.push_back(output.token);
  reply.logprobs.push_back(output.score.logprob);
  if (reply.extras.contains("top_logprobs")) {
    Json& likeliest = reply.extras["top_logprobs"].emplace_back(Json::array());
    for (const auto& [token, logprob] : output.score.likeliest) likeliest.push_back({token, logprob});
  }
  for (const inference::Score& score : output.prompt_scores) {
    reply.extras["prompt_logprobs"].push_back(score.logprob);
  }
  reply.finish = output.finish;

  for (; !pending_.empty(); pending_.erase(pending_.begin())) {
    Pending& first = pending_.begin()->second;
    if (form_ != Form::Json) write(std::exchange(first.text, ""));
    if (!first.finish) return;
    write(form_ == Form::Json ? json_of(first) + "\n" : "\n");
  }
}

void ReplyPrinter::end_line() {
  if (in_line_) write("\n");
}

// The stop signals restart write(), so this polls first. Otherwise a paused reader would keep the run alive.
void ReplyPrinter::write(std::string_view text) {
  constexpr int kPollMilliseconds = 100;
  if (!text.empty()) in_line_ = text.back() != '\n';
  while (!text.empty() && !closed_) {
    if (pollfd output{.fd = STDOUT_FILENO, .events = POLLOUT}; ::poll(&output, 1, kPollMilliseconds) == 0) {
      closed_ = launch::stop_requested();
    } else if (output.revents == 0) {
      continue;  // A signal has cut the wait short.
    } else if (const ssize_t written =
                   ::write(STDOUT_FILENO, text.data(), std::min<size_t>(text.size(), PIPE_BUF));
               written >= 0) {
      text.remove_prefix(written);
    } else if (errno == EPIPE || launch::stop_requested()) {
      closed_ = true;
    } else if (errno != EINTR) {
      fail("cannot write to standard output: ", errno_text());
    }
  }
}

}  // namespace shoal::cli
