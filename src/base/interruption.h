// Lets a front end stop long work.
#pragma once

namespace refleet::detail {

/// For the whole process. The check throws if the user has asked to stop.
void set_interruption_check(void (*check)());
/// Call it only where an exception leaves nothing half done. It is cheap.
void allow_interruption();
/// True says that this thread has begun a change which must end. The front end clears it.
void hold_interruptions(bool holds);
bool holds_interruptions();

}  // namespace refleet::detail
