#pragma once

#include "base/files.h"
#include "base/json_file.h"
