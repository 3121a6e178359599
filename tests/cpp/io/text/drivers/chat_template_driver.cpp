// Answers each line of standard input, a JSON request, with a line of JSON.
// A request has "model" (a folder) and "messages", and may have "file" (a template), "tools", "extras" and
// "prompt". With "prompt" the answer is {"text"}; without, {"text", "spans", "results"}. With "reply", the
// model's text after that prompt, it is the parsed message. Bad input gives {"error"}.

#include <iostream>

#include "shoal/core/error.h"
#include "shoal/io/text/chat/message_parser.h"
#include "shoal/io/text/chat_template.h"

namespace {

using shoal::Json;
using shoal::text::ChatTemplate;

Json parse_reply(const ChatTemplate& chat, const shoal::text::Conversation& conversation,
                 const std::string& reply) {
  using shoal::text::MessageParser;
  const shoal::text::Conventions& conventions = chat.conventions(conversation);
  MessageParser parser(chat.render(conversation, true), *conventions.reply, conventions.calls,
                       conversation.tools);
  const auto [reasoning, content, calls] = parser.push(reply, shoal::text::Ending::Stop);
  Json message = {{"format", conventions.calls != nullptr ? conventions.calls->name : ""},
                  {"reasoning", reasoning},
                  {"content", content},
                  {"calls", Json::array()}};
  for (const auto& call : calls)
    message["calls"].push_back({{"name", call.name}, {"arguments", call.arguments}});
  return message;
}

Json answer(Json request) {
  const auto model = request["model"].get<std::string>();
  const std::optional<ChatTemplate> chat =
      request.contains("file") ? ChatTemplate::from_file(request["file"].get<std::string>(), model)
                               : ChatTemplate::of_model(model);
  if (!chat) return nullptr;
  const shoal::text::Conversation conversation{request["messages"], request["tools"], request["extras"]};
  if (request.contains("reply")) return parse_reply(*chat, conversation, request["reply"]);
  if (request.contains("prompt")) {
    return {{"text", chat->render(conversation, request["prompt"].get<bool>())}};
  }
  const ChatTemplate::Marked marked = chat->render_marked(conversation);
  return {{"text", marked.text}, {"spans", marked.assistant_spans}, {"results", marked.tool_results}};
}

}  // namespace

int main() try {
  for (std::string line; std::getline(std::cin, line);) {
    try {
      std::cout << answer(shoal::parse_json(line, "the request")) << '\n';
    } catch (const shoal::InputError& error) {
      std::cout << Json{{"error", error.what()}} << '\n';
    }
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
