#pragma once

#include <refleet/group.h>

namespace refleet::cli {

/// From now on Ctrl-C and SIGTERM only ask the job to stop. A second Ctrl-C ends it at once.
void listen_for_stop();
/// Whether any rank has been asked. Every rank must call it.
bool should_stop(const Group& world);

}  // namespace refleet::cli
