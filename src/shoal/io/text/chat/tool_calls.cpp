#include "shoal/io/text/chat/tool_calls.h"

#include <algorithm>
#include <array>

#include "shoal/core/strings.h"
#include "shoal/io/text/chat/call_text.h"
#include "shoal/io/text/chat/tool_schemas.h"

namespace shoal::text {
namespace {

// Until its arguments have more than their brace, what looks like a call may still prove to be text.
bool has_begun(const ToolCall& call) { return !call.name.empty() && call.arguments.size() > 1; }

// Whether a value's text so far, and any that goes on from it, can only be a string.
bool is_surely_string(std::string_view text, std::set<std::string> types) {
  if (trimmed(text).size() > std::string_view("false").size()) {
    types.erase("null");
    types.erase("boolean");
  }
  return types.size() == 1 && types.contains("string");
}

// A recursive-descent parser, which adds to the calls as it reads.
class CallReader {
 public:
  CallReader(const ToolCallFormat& format, std::string_view text, Ending ending, const Json& tools,
             ValueEnd& value_end)
      : format_(format),
        tools_(tools),
        value_end_(value_end),
        size_(text.size()),
        text_(format, text, ending) {}

  ToolCallBlock read(std::string_view name) {
    try {
      read_block(name);
    } catch (const NeedsMoreText&) {
      block_.needs_more = true;
    } catch (const InputError&) {
      // What has gone into a call's arguments is not content as well.
      const bool is_in_call = !block_.calls.empty() && has_begun(block_.calls.back());
      if (is_in_call && !block_.calls.back().is_complete) mark_used();
    }
    if (!block_.calls.empty() && !has_begun(block_.calls.back())) block_.calls.pop_back();
    block_.size = position();
    return std::move(block_);
  }

 private:
  size_t position() const { return size_ - text_.rest().size(); }
  void mark_used() { block_.used = position(); }

  // Models often stop without their closing markers.
  void close(std::string_view marker) {
    if (!marker.empty() && !text_.is_over()) text_.expect(marker);
    mark_used();
  }

  // A block that has no end runs to the next one.
  bool is_after_calls() const {
    const Markers& block = format_.block;
    return text_.is_over() || text_.is_at(!format_.list.end.empty() ? format_.list.end
                                          : !block.end.empty()      ? block.end
                                                                    : block.begin);
  }

  void read_block(std::string_view name) {
    // After an open-ended call, any word would pass for the name of another.
    const bool has_many = name.empty() && !format_.is_open_ended();
    text_.expect(format_.list.begin);
    do {
      ToolCall& call = block_.calls.emplace_back();
      call.name = name;
      format_.name_key.empty() ? read_named_call(call) : read_object_call(call);
    } while (has_many && !is_after_calls() && text_.accept(format_.separator) && !is_after_calls());
    close(format_.list.end);
    close(format_.block.end);
  }

  void complete(ToolCall& call) {
    parse_json(call.arguments, "the arguments");
    call.is_complete = true;
    if (has_begun(call)) mark_used();
  }

  void copy_json_object(std::string& out) {
    CallText ahead = text_;
    require(ahead.accept("{") && (ahead.is_at("\"") || ahead.is_at("}")), "an object is missing");
    text_.copy_json(out);
  }

  void read_object_call(ToolCall& call) {
    text_.expect("{");
    do {
      const std::string key = text_.read_quoted();
      text_.expect(":");
      if (key == format_.name_key && call.name.empty()) {
        call.name = text_.read_quoted();
        if (has_begun(call)) mark_used();
      } else if (key == "id" && !has_begun(call) && text_.is_at("\"")) {
        call.id = text_.read_quoted();
      } else if ((key == "arguments" || key == "parameters") && call.arguments.empty() &&
                 !text_.is_at("null")) {
        copy_json_object(call.arguments);
        complete(call);
      } else {
        std::string ignored;
        text_.copy_json(ignored);
      }
    } while (text_.accept(","));
    if (!has_begun(call) || !is_after_calls()) text_.expect("}");
    // Without markers, only the arguments distinguish a call from an answer that is JSON with a name.
    require(!call.name.empty() && (call.is_complete || !format_.is_whole_reply),
            "a call needs a name and arguments");
    if (!call.is_complete) call.arguments = "{}";
    call.is_complete = true;
    mark_used();
  }

  void read_named_call(ToolCall& call) {
    text_.expect(format_.call.begin);
    if (call.name.empty()) call.name = text_.read_name();
    if (!format_.before_id.empty() && text_.accept(format_.before_id)) call.id = text_.read_name();
    text_.expect(format_.before_arguments);
    switch (format_.arguments) {
      case ArgumentSyntax::Json:
        copy_json_object(call.arguments);
        break;
      case ArgumentSyntax::Literal:
      case ArgumentSyntax::Keywords:
        text_.copy_members(call.arguments, format_.brackets(), format_.assignment());
        break;
      case ArgumentSyntax::Tags:
        copy_tags(call.arguments, find_function(tools_, call.name));
    }
    complete(call);
    close(format_.call.end);
  }

  std::string_view end_of_tags() const {
    return format_.is_open_ended() ? format_.block.end : format_.call.end;
  }

  void copy_tags(std::string& out, const Json& function) {
    const Json& parameters = member(function, "parameters");
    const bool is_strict = member(function, "strict") == true && parameters.is_object();
    const Json::json_pointer properties =
        is_strict ? follow_references(parameters, Json::json_pointer()) / "properties" : Json::json_pointer();
    out += '{';
    for (const char* comma = ""; text_.accept(format_.key.begin); comma = ",") {
      const std::string key(text_.read_key(format_.key.end));
      text_.expect(format_.value.begin);
      out.append(comma).append(Json(key).dump()).append(":");
      if (!is_strict || !parameters.contains(properties / key)) {
        copy_tagged_value(out, types_of(parameters, key));
      } else if (const auto strings = find_plain_strings(parameters, properties / key, format_)) {
        copy_tagged_value(out, {"string", strings->allows_null ? "null" : "string"});
      } else {
        text_.copy_json(out);
        text_.expect(format_.value.end);
      }
    }
    require(text_.is_over() || text_.is_at(end_of_tags()), "text follows the arguments");
    out += '}';
  }

  void copy_tagged_value(std::string& out, const std::set<std::string>& types) {
    const std::string_view padding = format_.padding;
    const size_t end = find_value_end();
    const bool is_closed = end != std::string_view::npos;
    std::string_view value = text_.take(is_closed || text_.has_stopped() ? end : certain_size());
    if (value.starts_with(padding)) value.remove_prefix(padding.size());
    if (!is_closed) {
      if (text_.has_stopped() || is_surely_string(value, types)) append_escaped(out += '"', value);
      text_.run_out();
    }
    if (value.ends_with(padding)) value.remove_suffix(padding.size());
    out += typed_value(value, types).dump();
    text_.accept(format_.value.end);
  }

  // Returns how much of an unfinished value precedes every place at which it could prove to end.
  size_t certain_size() const {
    const std::string_view rest = text_.rest(), padding = format_.padding;
    const std::string padded[] = {concat(padding, format_.value.end), concat(padding, format_.key.begin),
                                  concat(padding, end_of_tags())};
    const std::array<std::string_view, 4> markers = {format_.value.end, padded[0], padded[1], padded[2]};
    size_t size = rest.size() - unfinished_marker_size(rest, markers);
    for (const std::string_view marker : markers) size = std::min(size, rest.find(marker));
    return size;
  }

  // Text that could be a string or something else is a string, unless the schema allows the other type or
  // has no place for a string.
  Json typed_value(std::string_view text, const std::set<std::string>& types) const {
    if (is_surely_string(text, types)) return text;
    std::optional<Json> value = parse_bare_value(text);
    if (!value && (types.contains("array") || types.contains("object"))) value = parse_python_value(text);
    const bool is_other =
        value && !value->is_string() && (!types.contains("string") || types.contains(schema_type_of(*value)));
    return is_other ? std::move(*value) : Json(text);
  }

  std::optional<Json> parse_python_value(std::string_view text) const {
    CallText literal(format_, text, Ending::Stop);
    std::string json;
    try {
      literal.copy_literal(json);
      return literal.is_over() ? parse_bare_value(json) : std::nullopt;
    } catch (const InputError&) {
      return std::nullopt;
    }
  }

  // An end marker counts only before another key or the call's end.
  size_t find_end_marker() const {
    const std::string_view rest = text_.rest(), opener = format_.value_opener(), closer = format_.value.end;
    size_t opening = value_end_ == ValueEnd::Paired ? rest.find(opener) : std::string_view::npos;
    size_t end = rest.find(closer);
    for (size_t depth = 0; end != std::string_view::npos; end = rest.find(closer, end + 1)) {
      for (; opening < end; opening = rest.find(opener, opening + 1)) ++depth;
      const std::string_view after = after_space(rest.substr(end + closer.size()));
      if (depth > 0) {
        --depth;
      } else if (after.starts_with(format_.key.begin) || after.starts_with(end_of_tags()) ||
                 (after.empty() && text_.has_stopped())) {
        break;
      }
    }
    return end;
  }

  size_t find_value_end() {
    size_t end = find_end_marker();
    if (end == std::string_view::npos && text_.has_stopped() && value_end_ == ValueEnd::Paired) {
      value_end_ = ValueEnd::Nearest;
      end = find_end_marker();
    }
    const std::string_view padding = format_.padding;
    if (value_end_ == ValueEnd::Paired || padding.empty()) return end;
    // Qwen's models sometimes go on to the next key, or to the call's end, without ending the value.
    for (const std::string_view marker : {format_.key.begin, format_.call.end}) {
      const size_t next = text_.rest().substr(0, end).find(concat(padding, marker));
      if (next != std::string_view::npos) end = next + padding.size();
    }
    return end;
  }

  const ToolCallFormat& format_;
  const Json& tools_;
  ValueEnd& value_end_;
  size_t size_;
  CallText text_;
  ToolCallBlock block_;
};

}  // namespace

ToolCallBlock read_tool_calls(const ToolCallFormat& format, std::string_view text, Ending ending,
                              const Json& tools, std::string_view name, ValueEnd& value_end) {
  return CallReader(format, text, ending, tools, value_end).read(name);
}

std::string call_head(const ToolCallFormat& format, std::string_view name) {
  if (format.name_key.empty()) return concat(name, '\n');
  return concat("{\"", format.name_key, "\": ", Json(name), ", \"", format.arguments_key, "\": ");
}

std::vector<std::string> unmarked_openers(const ToolCallFormat& format, const Json& tools) {
  std::vector<std::string> openers;
  if (!format.is_whole_reply && !format.opens_with_name) return openers;
  for (const std::string_view name : tool_names(tools)) openers.push_back(call_head(format, name) + '{');
  return openers;
}

std::string_view leading_name(std::string_view text) {
  return text.substr(0, text.find_first_of(" \t\r\n<>[]{}()\"`"));
}

size_t unfinished_marker_size(std::string_view text, std::span<const std::string_view> markers) {
  size_t longest = 0;
  for (const std::string_view marker : markers) {
    size_t size = std::min(text.size(), marker.size());
    while (!text.ends_with(marker.substr(0, size))) --size;
    longest = std::max(longest, size);
  }
  return longest;
}

}  // namespace shoal::text
