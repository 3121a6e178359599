#include "shoal/frontends/serve/responses_api/output.h"

#include "shoal/frontends/serve/openai.h"

namespace shoal::serve::responses_api {

void OutputItems::add_reasoning(std::string_view text) {
  if (open_ != Kind::Reasoning) {
    open(Kind::Reasoning, "rs_",
         {{"type", "reasoning"}, {"summary", Json::array()}, {"content", Json::array()}});
    open_part({{"type", "reasoning_text"}, {"text", ""}});
  }
  part()["text"].get_ref<std::string&>() += text;
  announce_change("response.reasoning_text.delta", {{"delta", text}});
}

void OutputItems::add_text(std::string_view text, Json logprobs) {
  if (open_ != Kind::Text) {
    open(Kind::Text, "msg_", {{"type", "message"}, {"role", "assistant"}, {"content", Json::array()}});
    open_part(
        {{"type", "output_text"}, {"text", ""}, {"annotations", Json::array()}, {"logprobs", Json::array()}});
  }
  part()["text"].get_ref<std::string&>() += text;
  Json& kept = part()["logprobs"];
  kept.insert(kept.end(), logprobs.begin(), logprobs.end());
  if (text.empty()) return;
  announce_change("response.output_text.delta", {{"delta", text}, {"logprobs", std::move(logprobs)}});
}

void OutputItems::begin_call(const std::string& id, const std::string& name) {
  open(Kind::Call, "fc_", {{"type", "function_call"}, {"call_id", id}, {"name", name}, {"arguments", ""}});
}

void OutputItems::add_arguments(std::string_view text) {
  if (!is_in_call()) throw ApiError(500, "a call's arguments have come after its end");
  items_.back()["arguments"].get_ref<std::string&>() += text;
  announce_change("response.function_call_arguments.delta", {{"delta", text}});
}

void OutputItems::close(bool is_whole) {
  if (open_ == Kind::None) return;
  Json& item = items_.back();
  item["status"] = is_whole ? "completed" : "incomplete";
  if (streams_) {
    if (open_ == Kind::Call) {
      announce_change("response.function_call_arguments.done",
                      {{"name", item["name"]}, {"arguments", item["arguments"]}});
    } else if (open_ == Kind::Text) {
      announce_change("response.output_text.done",
                      {{"text", part()["text"]}, {"logprobs", part()["logprobs"]}});
    } else {
      announce_change("response.reasoning_text.done", {{"text", part()["text"]}});
    }
    if (open_ != Kind::Call) announce_change("response.content_part.done", {{"part", part()}});
    announce_item("response.output_item.done");
  }
  open_ = Kind::None;
}

Json OutputItems::take_items() {
  if (std::exchange(open_, Kind::None) != Kind::None) items_.back()["status"] = "incomplete";
  return std::exchange(items_, Json::array());
}

void OutputItems::announce(const char* type, Json members) {
  if (!streams_) return;
  Json event = {{"type", type}, {"sequence_number", sequence_number_++}};
  for (auto& [name, value] : members.get_ref<Json::object_t&>()) event[name] = std::move(value);
  events_.push_back({.name = type, .data = line_of(event)});
}

void OutputItems::open(Kind kind, std::string_view id_prefix, Json item) {
  close(/*is_whole=*/!is_in_call());  // A whole call has been closed already.
  item["id"] = new_id(id_prefix);
  item["status"] = "in_progress";
  items_.push_back(std::move(item));
  open_ = kind;
  has_answer_ = has_answer_ || kind != Kind::Reasoning;
  announce_item("response.output_item.added");
}

void OutputItems::open_part(Json part) {
  announce_change("response.content_part.added", {{"part", part}});
  items_.back()["content"].push_back(std::move(part));
}

void OutputItems::announce_item(const char* type) {
  announce(type, {{"output_index", items_.size() - 1}, {"item", items_.back()}});
}

// A message or reasoning has exactly one part, and a call has none.
void OutputItems::announce_change(const char* type, Json members) {
  members["item_id"] = items_.back()["id"];
  members["output_index"] = items_.size() - 1;
  if (open_ != Kind::Call) members["content_index"] = 0;
  announce(type, std::move(members));
}

}  // namespace shoal::serve::responses_api
