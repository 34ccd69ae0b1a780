// Only compiled: flow.hpp alone, in each dialect, brings in what programs for the original library expect.
#include "flow.hpp"

// Programs have their own types of these names, and some say `using namespace flow`.
struct Message {};
using namespace flow;

int use(Client& client, const std::map<std::string, std::string>& settings, std::vector<Message>& messages) {
  std::stringstream text;
  text << version << messages.size();
  ctx0 = Context(settings);
  ctx0.on_message([](const MessageView&) {});
  return Sender(&ctx0, "dms").send("t", text.str()) + client.send(std::string("t"), 2.5);
}
