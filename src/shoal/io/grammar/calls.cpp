#include "shoal/io/grammar/calls.h"

#include <set>

#include "shoal/core/strings.h"
#include "shoal/io/grammar/arguments.h"
#include "shoal/io/grammar/chat.h"
#include "shoal/io/text/chat/tool_calls.h"
#include "shoal/io/text/chat/tool_schemas.h"

namespace shoal::grammar {
namespace {

constexpr size_t kMostTools = 512, kMostNameBytes = 256;

// Templates differ in where they break lines, so white space may stand between any two parts.
class Spaced {
 public:
  Spaced& then(Format part) {
    if (!parts_.empty()) parts_.push_back(whitespace());
    parts_.push_back(std::move(part));
    return *this;
  }

  Spaced& then(std::string_view marker) { return marker.empty() ? *this : then(markup(std::string(marker))); }

  Format done() { return sequence(std::move(parts_)); }

 private:
  std::vector<Format> parts_;
};

// The model names the tool after the channel, and the template before it. The call's end is an end token.
Format call_in_channel(const text::Channels& channels, const text::ToolCallFormat& format,
                       const std::string& name, Format arguments) {
  const Format channel = markup(concat(channels.channel, channels.calls));
  const Format recipient = sequence({markup(concat(' ', format.block.begin)), literal(name)});
  return sequence(
      {one_of({sequence({channel, recipient}), sequence({recipient, channel})}),
       maybe(sequence({literal(" "), maybe(markup(std::string(channels.content_type))), literal("json")})),
       markup(std::string(channels.body.begin)), std::move(arguments)});
}

Format call_in_block(const text::ToolCallFormat& format, const std::string& name, Format arguments) {
  if (!format.name_key.empty() || format.opens_with_name) {
    return sequence({literal(text::call_head(format, name)), std::move(arguments),
                     literal(format.name_key.empty() ? "" : "}")});
  }
  std::vector<Format> head = {markup(std::string(format.call.begin)), literal(name)};
  if (!format.before_id.empty()) {
    const std::string id = concat("[A-Za-z0-9]{", text::kShortIdSize, '}');
    head.push_back(maybe(sequence({markup(std::string(format.before_id)), regex(id, "")})));
  }
  return Spaced()
      .then(sequence(std::move(head)))
      .then(format.before_arguments)
      .then(std::move(arguments))
      .then(format.call.end)
      .done();
}

Format any_call(const text::ReplyFormat& reply, const text::ToolCallFormat& format, const CallRules& rules) {
  require(rules.tools.size() <= kMostTools, rules.name, ": a forced or strict call can choose from at most ",
          kMostTools, " tools; give fewer");
  ArgumentFormats formats(format, rules.poll);
  std::set<std::string> names;
  std::vector<Format> calls;
  for (const Json& tool : rules.tools) {
    const Json& function = tool.at("function");
    const std::string name = function.at("name"), label = concat(rules.name, ", in ", excerpt(name));
    require(!name.empty() && name.size() <= kMostNameBytes && text::leading_name(name) == name, label,
            ": a name takes 1 to ", kMostNameBytes, " bytes, with no spaces, brackets or quotes; rename it");
    require(names.insert(name).second, label, ": two tools have that name; rename one");
    const bool follows_schema = rules.follows_all_schemas || text::member(function, "strict") == true;
    Format arguments = follows_schema ? formats.of(function, label) : formats.any();
    calls.push_back(reply.channels ? call_in_channel(*reply.channels, format, name, std::move(arguments))
                                   : call_in_block(format, name, std::move(arguments)));
  }
  return one_of(std::move(calls));
}

// `opening` stands for the marker that opens the first block.
Format blocks_of(Format call, const text::ToolCallFormat& format, bool allows_several, Format opening) {
  const bool has_one_block = format.has_all_calls || format.opens_with_name;
  if (allows_several && has_one_block) {
    call = separated(std::move(call), format.opens_with_name ? format.block.begin : format.separator);
  }
  Format block = Spaced()
                     .then(std::move(opening))
                     .then(format.list.begin)
                     .then(std::move(call))
                     .then(format.list.end)
                     .then(format.block.end)
                     .done();
  return allows_several && !has_one_block ? separated(std::move(block), "") : block;
}

}  // namespace

Format calls_or_answer(const text::ReplyFormat& reply, const text::ToolCallFormat& format,
                       const CallRules& rules, std::optional<Format> content) {
  Format calls = any_call(reply, format, rules);
  const bool is_free = !rules.is_forced && !content;
  std::vector<std::string> openers = text::unmarked_openers(format, rules.tools);
  const bool may_lack_marker = !openers.empty();
  openers.emplace_back(reply.channels ? reply.channels->body.end : format.block.begin);
  const Format text = any_text(openers);

  if (!reply.channels) {
    Format opening = markup(std::string(format.block.begin));
    if (is_free && format.opens_with_name) opening = sequence({text, std::move(opening)});
    calls = blocks_of(std::move(calls), format, rules.allows_several,
                      may_lack_marker ? maybe(std::move(opening)) : std::move(opening));
    if (!is_free) calls = sequence({whitespace(), std::move(calls)});
  }
  if (rules.is_forced) return calls;
  if (is_free && !may_lack_marker && !reply.channels && reply.answer.begin.empty()) {
    return sequence({text, maybe(std::move(calls))});
  }
  return one_of({std::move(calls), answer(reply, std::move(content).value_or(text))});
}

}  // namespace shoal::grammar
