// Lets Ctrl-C in Python stop long C++ work, such as planning or running a program.
#pragma once

namespace refleet::detail {

/// Sets the process's check: a function that throws if the user has asked to stop.
void set_interruption_check(void (*check)());
/// Runs the check, at most every 100 ms. Call only where an exception leaves nothing half done.
void allow_interruption();
/// Pass true before a change that must not stop half-way, such as a weight update. This thread then
/// skips the check until the Python caller passes false.
void hold_interruptions(bool holds);
bool holds_interruptions();

}  // namespace refleet::detail
