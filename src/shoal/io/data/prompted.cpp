#include "shoal/io/data/prompted.h"

#include <algorithm>
#include <utility>

#include "shoal/core/error.h"
#include "shoal/core/shell.h"
#include "shoal/core/strings.h"
#include "shoal/io/data/column_hints.h"
#include "shoal/io/data/fields.h"
#include "shoal/io/data/messages.h"

namespace shoal::data {
namespace {

bool is_plain_text(const Json& row, std::string_view source, std::string_view reply) {
  return (source == "prompt" || source == "chosen") && !row.at(source).is_structured() &&
         !required_field(row, reply).is_structured() && !has_chat_fields(row);
}

// Messages that were saved as a string, as a CSV cell must be, would be trained with their brackets and
// quotes.
void refuse_messages_as_text(const Json& row, std::initializer_list<std::string_view> fields) {
  for (const std::string_view field : fields) {
    const Json& value = row.at(field);
    if (!value.is_string() || field == "instruction") continue;
    require(!looks_like_messages(value.get_ref<const std::string&>()), '"', field,
            "\" looks like a message or a list of them, but is a string, and would be read as text. Save it ",
            "as a list, in JSON Lines or Parquet; if the text is meant, make it a message's \"content\"");
  }
}

// Has the row's system prompt and tools, and no other message.
Chat empty_chat(const Json& row, std::string_view source) {
  Chat chat(row);
  if (source == "conversations") chat.wrap_bare_tools();
  return chat;
}

Chat prompt_chat(const Json& row, std::string_view source) {
  Chat chat = empty_chat(row, source);
  if (source == "instruction") {
    chat.add_instruction(row);
  } else if (source == "prompt") {
    chat.add_field(row, source, "user", /*train=*/false);
  } else {
    chat.add_messages(row, source, /*train=*/false);
  }
  require(chat.size() > 0, '"', source, "\" has no messages");
  return chat;
}

Chat with_reply(Chat chat, const Json& row, std::string_view reply) {
  chat.add_field(row, reply, "assistant", /*train=*/true);
  return chat;
}

// Adds a conversation whose messages after the first `prompt_messages` are the completion, from `field`.
void add_sequence(Prompted& prompted, Chat chat, size_t prompt_messages, std::string_view field) {
  const Json& messages = chat.conversation().messages;
  require(prompt_messages < messages.size(), '"', field, "\" has no message after the prompt");
  const Json& role = messages[prompt_messages]["role"];
  require(role == "assistant", "the reply in \"", field, "\" must start with an assistant's message, not a ",
          role.get_ref<const std::string&>(), "'s",
          field == "chosen" || field == "rejected" ? "; both replies of a pair need the same prompt" : "");
  for (size_t index = prompt_messages; index < messages.size(); ++index) {
    require(!is_excluded(messages[index]), "a message of \"", field,
            "\" is marked as not to be trained, but a reply is scored as a whole; ",
            "remove the mark, or name its field in --ignore-fields");
  }
  chat.start_responses_at(prompt_messages);
  prompted.sequences.emplace_back(std::move(chat));
}

// The bytes of TRL's implicit prompt. It ends before the first character that differs and a space before
// that one, or else before the last character of the shorter text.
size_t implicit_prompt_bytes(std::string_view chosen, std::string_view rejected) {
  size_t bytes = std::ranges::mismatch(chosen, rejected).in1 - chosen.begin();
  const bool differs = bytes < std::min(chosen.size(), rejected.size());
  if (!differs && bytes > 0) --bytes;
  while (bytes > 0 && (chosen[bytes] & 0xC0) == 0x80) --bytes;
  return differs && bytes > 0 && chosen[bytes - 1] == ' ' ? bytes - 1 : bytes;
}

size_t implicit_prompt_messages(const Chat& chosen, const Chat& rejected) {
  const size_t shorter = std::min(chosen.size(), rejected.size());
  size_t count = 0;
  // An ordered object is unequal to one with its keys in another order, and Python's is not.
  const auto message = [&](const Chat& chat) { return LargeJson(chat.conversation().messages[count]); };
  while (count + 1 < shorter && message(chosen) == message(rejected)) ++count;
  return count;
}

// Two replies may start alike by chance, and must not be trained without their question for that.
void refuse_unmapped_prompt(const Json& row) {
  const std::optional<std::string> name = find_unseen_prompt(row, row.at("chosen"));
  if (!name) return;
  reject(R"(the row has no "prompt", and the model would not see its )", excerpt(*name),
         ". This would probably work:\n  --columns ", shell_word("prompt=" + *name),
         "\nor, to put each pair into the model's chat template:\n  --columns ",
         shell_word("instruction=" + *name), "\nIf both replies start with the prompt, add --ignore-fields ",
         shell_word(*name));
}

[[noreturn]] void refuse_without_prompt(const Json& row, std::string_view source) {
  require(source == "chosen", R"("chosen" repeats ")", source,
          R"(", but "rejected" does not; write the prompt into both replies, or into neither)");
  refuse_unmapped_prompt(row);
  reject(R"(the row has no "prompt", and "chosen" and "rejected" do not start with the same one. It has )",
         field_names(row), "; name the prompt with --columns prompt=NAME, or with instruction=NAME to put ",
         "it into the model's chat template");
}

Prompted read_implicit_text_pair(const Json& row) {
  // An empty cell is likelier to be a lost prompt than a sign that the replies hold one.
  for (const char* name : {"prompt", "instruction"}) {
    require(!row.contains(name), '"', name, "\" is empty or null. Fill it in or, if both replies start with ",
            "the prompt, remove that field");
  }
  const std::string &chosen = string_field(row, "chosen"), &rejected = string_field(row, "rejected");
  const size_t bytes = implicit_prompt_bytes(chosen, rejected);
  if (bytes == 0) refuse_without_prompt(row, "chosen");
  refuse_unmapped_prompt(row);
  return {PlainText{chosen.substr(0, bytes)}, {PlainText{chosen, bytes}, PlainText{rejected, bytes}}};
}

Prompted read_implicit_chat_pair(const Json& row, std::string_view source) {
  const Chat empty = empty_chat(row, source);
  Chat chosen = with_reply(empty, row, "chosen"), rejected = with_reply(empty, row, "rejected");
  const size_t messages = implicit_prompt_messages(chosen, rejected);
  if (messages <= empty.size()) refuse_without_prompt(row, source);
  Prompted prompted{chosen.first(messages)};
  add_sequence(prompted, std::move(chosen), messages, "chosen");
  add_sequence(prompted, std::move(rejected), messages, "rejected");
  return prompted;
}

// The prompt is in `source`, and each of the `replies` has only what follows it.
Prompted read_explicit(const Json& row, std::string_view source,
                       std::initializer_list<std::string_view> replies) {
  if (std::ranges::all_of(replies, [&](auto reply) { return is_plain_text(row, source, reply); })) {
    const std::string& prompt = string_field(row, source);
    Prompted prompted{PlainText{prompt}};
    for (const std::string_view reply : replies) {
      prompted.sequences.emplace_back(PlainText{prompt + string_field(row, reply), prompt.size()});
    }
    return prompted;
  }
  const Chat prompt = prompt_chat(row, source);
  // Such a conversation most likely holds one of the replies, which the model would then see in its prompt.
  require(source == "prompt" || !prompt.ends_with_reply(), '"', source,
          "\" ends with the assistant's reply, so it is not a prompt; remove that message");
  Prompted prompted{prompt};
  for (const std::string_view reply : replies) {
    add_sequence(prompted, with_reply(prompt, row, reply), prompt.size(), reply);
  }
  return prompted;
}

bool parse_label(const Json& value, std::string_view name) {
  if (value.is_boolean()) return value.get<bool>();
  if (value == 0 || value == 1) return value == 1;
  const std::string word = value.is_string() ? to_lower(trimmed(value.get_ref<const std::string&>())) : "";
  const auto is_one_of = [&](std::initializer_list<std::string_view> words) {
    return std::ranges::count(words, word) > 0;
  };
  if (is_one_of({"true", "t", "yes", "y", "1", "good", "chosen", "desirable", "thumbs_up"})) return true;
  if (is_one_of({"false", "f", "no", "n", "0", "bad", "rejected", "undesirable", "thumbs_down"}))
    return false;
  reject('"', name, "\" must say whether the reply is desirable, as true or false, 1 or 0, or yes or no, ",
         "but is ", excerpt(value));
}

bool read_label(const Json& row) {
  std::optional<bool> desirable;
  for (const char* name : {"label", "kto_tag"}) {
    const Json* value = find_field(row, name);
    if (value == nullptr) continue;
    const bool label = parse_label(*value, name);
    require(desirable.value_or(label) == label,
            R"("label" and "kto_tag" disagree; name one of them in --ignore-fields)");
    desirable = label;
  }
  if (!desirable) {
    require(!row.contains("label") && !row.contains("kto_tag"),
            "the row's label is empty or null; fill it in, or remove the row");
    reject("the row has ", field_names(row), R"(, but --objective kto also needs "label" or "kto_tag", )",
           "true for a desirable reply and false for another. Name that column with --columns label=NAME; ",
           "if every reply is desirable, drop --objective");
  }
  return *desirable;
}

bool holds_unreadable_text(const Json& value) {
  return value.is_discarded() ||
         (value.is_structured() && std::any_of(value.begin(), value.end(), holds_unreadable_text));
}

}  // namespace

Prompted read_pair(const Json& row, std::string_view source) {
  required_field(row, "chosen");
  refuse_messages_as_text(row, {source, "chosen", "rejected"});
  if (source != "chosen") {
    return repeats_prompt(row, source, "chosen") ? read_implicit_chat_pair(row, source)
                                                 : read_explicit(row, source, {"chosen", "rejected"});
  }
  return is_plain_text(row, source, "rejected") ? read_implicit_text_pair(row)
                                                : read_implicit_chat_pair(row, source);
}

Prompted read_labelled(const Json& row, std::string_view source, std::string_view reply) {
  refuse_messages_as_text(row, {source, reply});
  const bool desirable = read_label(row);
  Prompted prompted;
  if (reply == source || repeats_prompt(row, source, reply)) {
    Chat chat = empty_chat(row, source);
    chat.add_messages(row, reply, /*train=*/true);
    require(chat.size() >= 2 && chat.ends_with_reply(), '"', reply,
            "\" must have a prompt and end with the assistant's reply. If the reply is in another column, ",
            "give --columns prompt=", reply, ",completion=NAME");
    const size_t messages = chat.size() - 1;
    prompted.prompt = chat.first(messages);
    add_sequence(prompted, std::move(chat), messages, reply);
  } else {
    prompted = read_explicit(row, source, {reply});
  }
  prompted.desirable = desirable;
  return prompted;
}

Prompted read_prompt(const Json& row, std::string_view source) {
  refuse_messages_as_text(row, {source});
  if (is_plain_text(row, source, source)) return {PlainText{string_field(row, source)}};
  Chat chat = prompt_chat(row, source);
  require(source == "prompt" || !chat.ends_with_reply(), '"', source,
          "\" ends with the assistant's reply, but --objective grpo samples its own. Remove that message, ",
          "or drop --objective to train on it");
  chat.start_responses_at(chat.size());
  return {std::move(chat)};
}

std::string fields_for_rewards(const Json& row) {
  for (const auto& [name, value] : row.items()) {
    require(!holds_unreadable_text(value), excerpt(name), " has half of a surrogate pair, or bytes that are ",
            "not UTF-8, so it cannot be given to a reward; remove it, or name it in --ignore-fields");
  }
  return row.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

}  // namespace shoal::data
