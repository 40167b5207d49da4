#include "interop/tensor/storages.h"
