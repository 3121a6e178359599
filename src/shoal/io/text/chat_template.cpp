#include "shoal/io/text/chat_template.h"

#include <mutex>

#include "shoal/io/text/chat/assistant_spans.h"
#include "shoal/io/text/chat/conventions.h"
#include "shoal/io/text/chat/fitting.h"
#include "shoal/io/text/chat/input.h"
#include "shoal/io/text/jinja/syntax.h"
#include "shoal/io/text/jinja/unicode.h"
#include "shoal/io/text/tokenizer_config.h"

namespace shoal::text {
namespace {

using jinja::Items;
using jinja::Value;

struct Source {
  std::string text;
  std::string origin;
};

// A model may have a second template for conversations with tools.
struct Sources {
  std::optional<Source> plain;
  std::optional<Source> for_tools;
};

std::tm local_time(std::time_t seconds) {
  std::tm local{};
  localtime_r(&seconds, &local);
  return local;
}

Source read_source(const fs::path& file) { return {read_text_file(file), concat(file)}; }

Sources sources_in_config(const fs::path& file) {
  if (!fs::exists(file)) return {};
  const auto config = read_json_file<LargeJson>(file);
  const auto found = config.find("chat_template");
  if (found == config.end() || found->is_null()) return {};
  const std::string origin = concat("chat_template in ", file);
  if (found->is_string()) return {.plain = Source{found->get<std::string>(), origin}};
  Sources sources;
  for (const LargeJson& entry : *found) {
    const auto has_string = [&](const char* key) { return entry.contains(key) && entry[key].is_string(); };
    require(has_string("name") && has_string("template"), origin,
            " must be a string, or a list of objects with a \"name\" and a \"template\"");
    const Source source{entry["template"].get<std::string>(), concat(entry["name"], " of ", origin)};
    if (entry["name"] == "default") sources.plain = source;
    if (entry["name"] == "tool_use") sources.for_tools = source;
  }
  require(sources.plain.has_value(), origin,
          " has no template named \"default\"; give one with --chat-template");
  return sources;
}

Sources sources_of_model(const fs::path& folder) {
  const fs::path plain = folder / "chat_template.jinja";
  const fs::path for_tools = folder / "additional_chat_templates" / "tool_use.jinja";
  if (!fs::exists(plain)) {
    // Some multimodal models have their template only in the processor's file.
    Sources sources = sources_in_config(folder / "tokenizer_config.json");
    return sources.plain ? std::move(sources) : sources_in_config(folder / "chat_template.json");
  }
  return {read_source(plain), fs::exists(for_tools) ? std::optional(read_source(for_tools)) : std::nullopt};
}

jinja::Program compile(const Source& source) {
  require(!jinja::trim(source.text).empty(), source.origin,
          " is empty; give a template with --chat-template");
  return jinja::parse(source.text, source.origin);
}

// One of a model's templates. Its conventions take a dozen renderings to learn, so they wait for a
// conversation that needs them.
struct Compiled {
  explicit Compiled(const Source& given)
      : source(given.text),
        program(compile(given)),
        conventions_of_text{.reply = &find_reply_format(source)} {}

  const std::string source;
  const jinja::Program program;
  const Conventions conventions_of_text;
  mutable std::once_flag learning;
  mutable std::optional<Conventions> conventions;
};

Items fitted_messages(const Conversation& conversation, const Conventions& conventions) {
  Items messages = chat::prepare_messages(conversation.messages, conventions.arguments_are_text);
  chat::fit_messages(messages, conventions);
  return messages;
}

// Many templates fail on a tool call without content. It is added only on failure, since others test for it.
jinja::Rendering render_leniently(const chat::Renderer& render, Items& messages, bool add_generation_prompt) {
  try {
    return render(messages, add_generation_prompt);
  } catch (const InputError&) {
    bool changed = false;
    for (Value& message : messages) {
      if (chat::field_of(message, "tool_calls").truthy() &&
          chat::field_of(message, "content").is<Value::Undefined>()) {
        message = chat::with_field(message, "content", "");
        changed = true;
      }
    }
    if (!changed) throw;
  }
  return render(messages, add_generation_prompt);
}

}  // namespace

struct ChatTemplate::Loaded {
  Loaded(const Sources& sources, const fs::path& model_folder)
      : plain(*sources.plain), special_tokens(read_special_tokens(model_folder)) {
    if (sources.for_tools) for_tools.emplace(*sources.for_tools);
  }

  const Compiled& template_for(const Conversation& conversation) const {
    return for_tools && !conversation.tools.is_null() ? *for_tools : plain;
  }

  const Conventions& conventions_for(const Conversation& conversation) const {
    const Compiled& chosen = template_for(conversation);
    if (!chat::depends_on_conventions(conversation)) return chosen.conventions_of_text;
    std::call_once(chosen.learning, [&] {
      const auto render = [&](const Conversation& sample, const Conventions& conventions) {
        Items messages = fitted_messages(sample, conventions);
        return render_leniently(renderer_for(chosen.program, sample, conventions), messages, false).text;
      };
      chosen.conventions = chat::learn_conventions(chosen.source, render);
    });
    return *chosen.conventions;
  }

  // If two variables share a name the first wins, so an extra variable can override a special token.
  jinja::Entries variables_of(const Conversation& conversation, const Conventions& conventions) const {
    const Json& extras = conversation.extras;
    require(conversation.tools.is_null() || conversation.tools.is_array(), "\"tools\" must be a list");
    require(extras.is_null() || extras.is_object(), "a chat template's extra variables must be an object");
    for (const char* name : {"messages", "tools", "add_generation_prompt"}) {
      require(!extras.contains(name), "\"", name, "\" cannot be an extra variable of a chat template");
    }
    jinja::Entries variables;
    if (extras.is_object()) variables = chat::value_of(extras).mapping()->entries;
    variables.emplace_back("tools", chat::fit_tools(chat::value_of(conversation.tools), conventions));
    variables.emplace_back("documents", Value::None{});
    for (const auto& [name, token] : special_tokens) {
      variables.emplace_back(Value::borrow(name), Value::borrow(token));
    }
    return variables;
  }

  chat::Renderer renderer_for(const jinja::Program& program, const Conversation& conversation,
                              const Conventions& conventions) const {
    const std::tm now = conversation.time ? local_time(*conversation.time) : load_time;
    return [now, &program, shared = variables_of(conversation, conventions)](const Items& messages,
                                                                             bool add_generation_prompt) {
      jinja::Entries variables = shared;
      variables.emplace_back("messages", messages);
      variables.emplace_back("add_generation_prompt", add_generation_prompt);
      return jinja::render(program, variables, now);
    };
  }

  std::string_view eos_token() const {
    const auto found = special_tokens.find("eos_token");
    return found == special_tokens.end() ? std::string_view() : found->second;
  }

  const Compiled plain;
  std::optional<Compiled> for_tools;
  const std::map<std::string, std::string> special_tokens;
  const std::tm load_time = local_time(std::time(nullptr));  // Fixed, so that a row renders the same all run.
};

std::optional<ChatTemplate> ChatTemplate::of_model(const fs::path& model_folder) {
  const Sources sources = sources_of_model(model_folder);
  if (!sources.plain) return std::nullopt;
  return ChatTemplate(std::make_shared<const Loaded>(sources, model_folder));
}

ChatTemplate ChatTemplate::from_file(const fs::path& file, const fs::path& model_folder) {
  return ChatTemplate(std::make_shared<const Loaded>(Sources{.plain = read_source(file)}, model_folder));
}

std::string ChatTemplate::render(const Conversation& conversation, bool add_generation_prompt) const {
  const Conventions& conventions = loaded_->conventions_for(conversation);
  const bool describes_tools = conversation.describes_tools && conversation.tools.is_array();
  Items messages = fitted_messages(conversation, conventions);
  if (describes_tools && conventions.calls == nullptr) {
    // The template does not get the tools, or it might ask for calls in its own form.
    const Conversation plain{.extras = conversation.extras, .time = conversation.time};
    return loaded_
        ->renderer_for(loaded_->plain.program, plain, conventions)(
            chat::with_tools_in_content(messages, chat::value_of(conversation.tools)), add_generation_prompt)
        .text;
  }
  const chat::Renderer render =
      loaded_->renderer_for(loaded_->template_for(conversation).program, conversation, conventions);
  if (describes_tools && !conventions.prints_tools) {
    chat::describe_tools(messages, chat::value_of(conversation.tools), *conventions.calls);
  }
  // Only a prompt is split, since training marks and weights a row's turns as they are written.
  if (add_generation_prompt) messages = chat::split_messages(std::move(messages), conventions);
  return render_leniently(render, messages, add_generation_prompt).text;
}

const Conventions& ChatTemplate::conventions(const Conversation& conversation) const {
  return loaded_->conventions_for(conversation);
}

const std::string& ChatTemplate::source() const { return loaded_->plain.source; }

ChatTemplate::Marked ChatTemplate::render_marked(const Conversation& conversation) const {
  const jinja::Program& program = loaded_->template_for(conversation).program;
  const Conventions& conventions = loaded_->conventions_for(conversation);
  const chat::Renderer render = loaded_->renderer_for(program, conversation, conventions);
  Items messages = fitted_messages(conversation, conventions);
  jinja::Rendering rendering = render_leniently(render, messages, false);
  try {
    if (!program.marks_generation) {
      return chat::find_assistant_spans(messages, std::move(rendering), render, loaded_->eos_token(),
                                        conventions);
    }
    std::vector<jinja::Span> spans = chat::find_marked_spans(messages, rendering, render);
    return {std::move(rendering.text), std::move(spans)};
  } catch (const InputError& error) {
    reject("cannot tell which text is the assistant's with ", program.origin, ": ", error.what(),
           ". Give --chat-template a copy with {% generation %} and {% endgeneration %} around each answer");
  }
}

}  // namespace shoal::text
