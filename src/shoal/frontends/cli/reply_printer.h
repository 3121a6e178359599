#pragma once

#include <map>
#include <string>
#include <vector>

#include "shoal/inference/engine.h"

namespace shoal::cli {

// Writes replies to standard output in the order of their requests. The first unfinished one streams, and
// later ones wait.
class ReplyPrinter {
 public:
  enum class Form { Text, Ids, Json };

  explicit ReplyPrinter(Form form);

  void expect(inference::RequestId request, const inference::Request& asked);
  void print(const inference::Event& event);

  // Ends a line that an interruption left open.
  void end_line();

  // Returns whether the reader has closed the pipe, as `head` does.
  bool is_closed() const { return closed_; }

 private:
  struct Pending {
    int64_t prompt_length;
    Json extras;       // The fields that only some requests ask for.
    std::string text;  // What has not been written.
    std::vector<int32_t> tokens;
    std::vector<float> logprobs;
    std::optional<inference::Finish> finish;
  };

  static std::string json_of(const Pending& reply);
  void write(std::string_view text);

  Form form_;
  std::map<inference::RequestId, Pending> pending_;
  bool in_line_ = false;
  bool closed_ = false;
};

}  // namespace shoal::cli
