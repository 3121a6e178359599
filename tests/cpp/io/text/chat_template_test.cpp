#include "shoal/io/text/chat_template.h"

#include <thread>

#include "shoal/core/error.h"
#include "support/scratch.h"

namespace shoal::text {
namespace {

TEST(ChatTemplate, ThreadsShareOneTemplate) {
  const std::string source =
      "{% set seen = namespace(count=0) %}{% for m in messages %}{% set seen.count = seen.count + 1 %}"
      "<{{ m.role }}>{{ m.content }}</s>{% endfor %}{{ '<assistant>' if add_generation_prompt else "
      "seen.count }}";
  const testing::ScratchFolder scratch;
  scratch.write("chat_template.jinja", source);
  const ChatTemplate chat = ChatTemplate::of_model(scratch.path()).value();

  const auto render_many = [&](int thread) {
    for (int row = 0; row < 200; ++row) {
      const std::string answer = concat(thread, ":", row);
      const Json messages = {{{"role", "user"}, {"content", "q"}},
                             {{"role", "assistant"}, {"content", answer}}};
      const ChatTemplate::Marked marked = chat.render_marked({.messages = messages});
      ASSERT_EQ(marked.text, "<user>q</s><assistant>" + answer + "</s>2");
      const auto [begin, end] = marked.assistant_spans.at(0);
      ASSERT_EQ(marked.text.substr(begin, end - begin), answer + "</s>");
    }
  };
  const std::jthread others[] = {std::jthread(render_many, 1), std::jthread(render_many, 2)};
  render_many(0);
}

}  // namespace
}  // namespace shoal::text
